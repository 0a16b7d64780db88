from webapp.accounts.access import Request
from webapp.api.routing import JobOut, Router
from webapp.generation import actions
from webapp.generation.options import GenerateOptions
from webapp.jobs.models import Job

router = Router()


@router.post("", response={201: JobOut})
def generate_dataset(request: Request, body: GenerateOptions) -> Job:
    """Have a teacher model write the next version of the dataset `name`, as `dataset generate` does."""
    return actions.start_generation(body, request.user)
