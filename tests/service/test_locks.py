import asyncio
import os
import signal
import subprocess

import pytest
from structlog.testing import capture_logs

from dispatch.config.load import ConfigError
from dispatch.service import locks
from dispatch.service.locks import AlreadyRunning, LockLost, sole_dispatcher
from tests.support.settings import make_settings
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("locks")


def with_arvados(connection, **sections):
    return make_settings(
        Services={"Controller": {"ExternalURL": "https://127.0.0.1"}},
        PostgreSQL={"ConnectionPool": 32, "Connection": connection},
        **sections,
    )


class Dispatcher:
    def __init__(self, settings):
        self.working = False
        self.task = asyncio.create_task(self._run(settings))

    async def _run(self, settings):
        async with sole_dispatcher(settings):
            self.working = True
            try:
                await asyncio.Event().wait()
            finally:
                self.working = False

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])


@pytest.fixture
async def start(monkeypatch, postgres):
    monkeypatch.setattr(locks, "RETRY_SECONDS", 0.05)
    started = []

    def start(**connection):
        started.append(Dispatcher(with_arvados(postgres.connection | connection)))
        return started[-1]

    yield start
    for dispatcher in started:
        await dispatcher.stop()
    await eventually(lambda: not postgres.lock_holder())


async def test_a_standby_says_once_that_it_waits_and_takes_over(start, monkeypatch):
    first = start()
    await eventually(lambda: first.working)
    tries, try_lock = [], locks._try_lock
    monkeypatch.setattr(locks, "_try_lock", lambda info: tries.append(1) or try_lock(info))
    with capture_logs() as logs:
        second = start()
        await eventually(lambda: len(tries) > 3)
    assert [line["reason"] for line in logs] == ["another dispatcher holds it"]
    assert not second.working

    await first.stop()
    assert first.task.cancelled()
    await eventually(lambda: second.working)


async def test_it_shares_the_lock_with_arvados_both_ways(start, postgres):
    take = "SELECT pg_try_advisory_lock(10005)"
    with postgres.connect() as upstream, capture_logs() as logs:
        assert upstream.execute(take).fetchone() == (True,)
        ours = start()
        await eventually(lambda: logs)
        assert not ours.working
    await eventually(lambda: ours.working)
    assert postgres.query(take) == [(False,)]


async def test_a_dropped_connection_stops_the_work_without_waiting_for_a_check(
    start, postgres, monkeypatch
):
    monkeypatch.setattr(locks, "CHECK_SECONDS", 3600)
    dispatcher = start()
    await eventually(lambda: dispatcher.working)
    postgres.query(f"SELECT pg_terminate_backend({postgres.lock_holder()})")
    with pytest.raises(LockLost):
        await dispatcher.task
    assert not dispatcher.working


async def test_a_frozen_server_stops_the_work(start, postgres, monkeypatch):
    monkeypatch.setattr(locks, "CHECK_SECONDS", 0.05)
    dispatcher = start()
    await eventually(lambda: dispatcher.working)
    backend = postgres.lock_holder()
    os.kill(backend, signal.SIGSTOP)
    try:
        monkeypatch.setattr(locks, "ANSWER_SECONDS", 0.2)
        with pytest.raises(LockLost, match="did not answer"):
            await dispatcher.task
    finally:
        os.kill(backend, signal.SIGCONT)
    assert not dispatcher.working


async def test_a_wrong_password_is_waited_out_and_never_logged(start):
    with capture_logs() as logs:
        dispatcher = start(password="hunter2")
        await eventually(lambda: logs)
    assert "password authentication failed" in logs[0]["reason"]
    assert "hunter2" not in str(logs)
    assert not dispatcher.task.done()


@pytest.mark.usefixtures("start")
async def test_the_section_works_as_clusters_write_it(postgres):
    written = {key.title(): value for key, value in postgres.connection.items()}
    written |= {"SAMPLE": "", "sslmode": "", "client_encoding": "UTF8", "search_path": "public"}
    async with sole_dispatcher(with_arvados(written | {"Port": postgres.port})):
        assert postgres.lock_holder()


@pytest.mark.usefixtures("start")
@pytest.mark.parametrize("failure", [KeyError, TimeoutError])
async def test_the_works_own_failure_comes_out_as_it_is(postgres, failure):
    with pytest.raises(failure):
        async with sole_dispatcher(with_arvados(postgres.connection)):
            raise failure


@pytest.mark.parametrize(
    "settings_with", [make_settings, lambda **s: with_arvados({"host": ""}, **s)]
)
async def test_with_no_database_a_second_one_is_told_who_holds_the_file(tmp_path, settings_with):
    settings = settings_with(Dispatch={"StateDirectory": tmp_path / "new"})
    async with sole_dispatcher(settings):
        with pytest.raises(AlreadyRunning, match=f"pid {os.getpid()} holds"):
            async with sole_dispatcher(settings):
                pass
    async with sole_dispatcher(settings):
        pass


async def test_a_child_that_outlives_the_dispatcher_does_not_keep_the_lock(tmp_path):
    settings = make_settings(Dispatch={"StateDirectory": tmp_path})
    async with sole_dispatcher(settings):
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, close_fds=False)
    with child:
        async with sole_dispatcher(settings):
            assert child.poll() is None


async def test_a_state_directory_that_cannot_be_made_is_a_config_fault(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"Dispatch\.StateDirectory: cannot write"):
        async with sole_dispatcher(make_settings(Dispatch={"StateDirectory": tmp_path / "file"})):
            pass
