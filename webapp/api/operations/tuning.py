from webapp.accounts.access import Request
from webapp.api.routing import JobOut, Router
from webapp.jobs.models import Job
from webapp.tuning import actions
from webapp.tuning.improve import actions as improving
from webapp.tuning.improve.estimate import TokenEstimate, estimate_tokens
from webapp.tuning.improve.options import ImproveOptions
from webapp.tuning.options import TrainOptions

router = Router()


@router.post("/train", response={201: JobOut})
def train(request: Request, body: TrainOptions) -> Job:
    """Gives the training job. Those that follow it are listed in its `followers`."""
    return actions.submit(body, request.user)[0]


@router.post("/improve", response={201: JobOut})
def improve(request: Request, body: ImproveOptions) -> Job:
    """The job's result has the `verdict`, and the new `model` unless there was nothing to learn."""
    return improving.submit(body, request.user)


@router.post("/improve/estimate", response=TokenEstimate)
def estimate_improve(request: Request, body: ImproveOptions) -> TokenEstimate:
    """The teacher and judge tokens that `/improve` would use with this body. Nothing is started."""
    return estimate_tokens(improving.build_recipe(body))
