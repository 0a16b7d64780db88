from webapp.generation.actions import start_generation
from webapp.generation.options import GenerateOptions

ROUTES = {"admin": "generation:generate generation:confirm"}
API = {"admin": "generate_dataset"}


def parameters(users):
    job = start_generation(
        GenerateOptions(name="generated", teacher="child", count=1, description="Help.", preview=True)
    )
    return {"generation:confirm": {"pk": job.pk}}
