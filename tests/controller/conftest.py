import pytest

from tests.support.controller import serve_controller


@pytest.fixture
def open_controller(tmp_path, database):
    """As serve_controller. A test that uses it runs once on each kind of database."""
    return lambda *args, **sections: serve_controller(
        tmp_path, *args, database=database, **sections
    )


@pytest.fixture
async def controller(open_controller):
    async with open_controller(Dispatch={"Secrets": {"HF_TOKEN": "hush"}}) as served:
        yield served
