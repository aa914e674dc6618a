import pytest

from tests.gcs import gcs_bucket  # noqa: F401
from tests.registries import _empty_mlflow_database, clearml_server, mlflow_database  # noqa: F401


@pytest.fixture(params=["mlflow", "clearml"])
def kind(request):
    request.getfixturevalue("mlflow_database" if request.param == "mlflow" else "clearml_server")
    return request.param
