import pytest

import tests.environment  # noqa: F401

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--wide", action="store_true", help="add the combinations of features")


def pytest_configure(config):
    config.addinivalue_line("markers", "lazy: also runs in the simulator's lazy mode")
    config.addinivalue_line("markers", "order(n): runs before the tests that have no such mark")
    # The process that only deals tests out to others is spared the time and memory of vLLM.
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("tests.fixtures")
