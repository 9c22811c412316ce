import pytest

from tests.diffusion_files import make_pipeline


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    return {family: make_pipeline(tmp_path_factory.mktemp(family), family) for family in ("sd1", "sd2", "sdxl")}
