"""Two services on one PostgreSQL database."""

import signal

import pytest

from tests.support.waiting import until


@pytest.fixture
def pair(serve, postgres):
    """The loopback cloud is kept in StateDirectory, so the two share that too."""
    first = serve(Dispatch={"Database": postgres.new_database()})
    second = serve(start=False, Dispatch=first.sections["Dispatch"])
    second.start(wait=False).until(lambda: second.logged("standing by"))
    urls = {first.url: {}, second.url: {}}
    first.configure(Services={"DispatchCloud": {"InternalURLs": urls}})  # for the commands
    return first, second


def start_work(service, directory):
    script = f"echo >> {directory}/starts; until [ -e {directory}/go ]; do sleep 0.1; done; echo ok"
    uuids = service.submit(
        {"command": ["sh", "-c", script], "name": "a"}, {"command": ["true"], "after": "a"}
    )
    service.until(lambda: service.record(uuids[0])["state"] == "Running")
    return uuids


def finish_work(service, directory, uuids):
    (directory / "go").touch()
    service.command("wait", *uuids)
    assert service.command("logs", uuids[0]).stdout == "ok\n"
    assert (directory / "starts").read_text() == "\n"


def test_the_standby_adopts_the_work_of_one_that_is_killed(pair, tmp_path):
    first, second = pair
    uuids = start_work(first, tmp_path)
    first.kill()
    second.until(lambda: second.logged("listening"))
    finish_work(first, tmp_path, uuids)


def test_one_that_freezes_is_replaced_and_then_stands_by(pair, tmp_path):
    first, second = pair
    uuids = start_work(first, tmp_path)
    first.process.send_signal(signal.SIGSTOP)
    second.until(lambda: second.logged("listening"))
    first.process.send_signal(signal.SIGCONT)
    first.until(lambda: first.logged("standing by"))
    finish_work(first, tmp_path, uuids)


def test_one_of_them_goes_on_when_the_database_drops_every_connection(pair, postgres, tmp_path):
    first, second = pair
    uuids = start_work(first, tmp_path)
    postgres.query(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'dispatch'"
    )
    first.until(lambda: first.logged("standing by"))
    until(lambda: len(first.logged("listening") + second.logged("listening")) == 2)
    finish_work(first, tmp_path, uuids)
    assert "Traceback" not in first.log_file.read_text()
