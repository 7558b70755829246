from tests.controller.conftest import controller, open_controller  # noqa: F401
