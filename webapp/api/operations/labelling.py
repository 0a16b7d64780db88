from webapp.accounts.access import Request
from webapp.api.routing import JobOut, Router
from webapp.jobs.models import Job
from webapp.tuning.labelling import actions
from webapp.tuning.labelling.options import LabelOptions

router = Router()


@router.post("", response={201: JobOut})
def label_dataset(request: Request, body: LabelOptions) -> Job:
    """Rank answers to a dataset's prompts into a model-labelled dataset, as `reward label` does."""
    return actions.submit(body, request.user)
