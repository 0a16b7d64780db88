from tests.support.deployments import caller, mock_models, web_url  # noqa: F401
