"""The pages that answer as you type."""

from webapp.lab.tools.base import LabTool
from webapp.lab.tools.corpus import SmoothingTool
from webapp.lab.tools.encoders import FillTool, FollowsTool, SensesTool, SimilarTool
from webapp.lab.tools.prediction import PredictTool, SpellingTool
from webapp.lab.tools.probability import PerplexityTool, ProbabilityTool, RankingTool

_GENERAL = PredictTool, ProbabilityTool, SpellingTool, RankingTool, PerplexityTool, SmoothingTool
ENCODER_TOOLS = FillTool, FollowsTool, SimilarTool, SensesTool
TOOLS: dict[str, type[LabTool]] = {tool.slug: tool for tool in (*_GENERAL, *ENCODER_TOOLS)}
