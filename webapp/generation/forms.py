from webapp.generation.options import GenerateOptions
from webapp.jobs.forms import JobForm


class GenerateForm(JobForm[GenerateOptions]):
    schema = GenerateOptions
    exclude = ("preview",)
