import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from dispatch.cli.main import main
from dispatch.config.credentials import ensure_credentials
from dispatch.config.load import load_settings
from dispatch.service.locks import file_lock
from tests.support.controller import TRUE, serve_controller
from tests.support.settings import config_text

RELEASED = Path(__file__).parents[1] / "data/controller-v1.db"


class Site:
    def __init__(self, directory, database=""):
        self.directory, self.database = directory, database
        self.config = directory.with_suffix(".yml")
        self.config.write_text(
            config_text(Dispatch={"StateDirectory": directory, "Database": database})
        )
        self.settings = load_settings([self.config])

    def serve(self):
        return serve_controller(self.directory, database=self.database)

    def command(self, name, path, status=0):
        words = [name, "--config", str(self.config), str(path)]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result.stderr


async def everything(controller):
    records = (await controller.get("/arvados/v1/containers"))["items"]
    for record in records:  # the two databases print different numbers of digits
        record["submitted_uptime"] = round(record["submitted_uptime"], 6)
    output = [
        await controller.get(f"/dispatch/v1/containers/{it['uuid']}/output") for it in records
    ]
    return records, output, await controller.cost(), await controller.get("/dispatch/v1/batches")


@pytest.mark.parametrize("into_postgres", [False, True])
async def test_a_backup_of_a_running_service_restores_into_either_kind(
    tmp_path, database, postgres, into_postgres
):
    old = Site(tmp_path / "old", database)
    new = Site(tmp_path / "new", postgres.new_database() if into_postgres else "")
    async with old.serve() as controller:
        first, second, total = await controller.submit(
            TRUE | {"name": "a", "array": "0-1"}, TRUE | {"after": "a"}
        )
        await controller.run(first, output=b"\0\xff")
        before, credentials = await everything(controller), ensure_credentials(old.settings)
        old.command("backup", file := tmp_path / "backup")
        await controller.submit_one()

    new.command("restore", file)

    assert file.stat().st_mode & 0o777 == 0o600
    assert ensure_credentials(new.settings) == credentials
    async with new.serve() as controller:
        assert await everything(controller) == before
        await controller.run(second)
        assert [status.uuid for status in await controller.store.waiting(None)] == [total]
        assert await controller.submit_one() > total


async def test_the_released_database_moves_to_postgresql(tmp_path, postgres):
    (state := tmp_path / "state").mkdir()
    shutil.copy(RELEASED, state / "controller.db")
    Site(state).command("backup", tmp_path / "backup")
    async with Site(state).serve() as controller:
        before = await everything(controller)

    site = Site(state, postgres.new_database())
    site.command("restore", tmp_path / "backup")

    async with site.serve() as controller:
        assert await everything(controller) == before
        assert len(before[0]) == 5


async def test_what_a_restore_replaces_can_itself_be_restored(tmp_path, database):
    site = Site(tmp_path / "state", database)
    async with site.serve() as controller:
        early = await controller.submit_one()
        site.command("backup", tmp_path / "backup")
        late = await controller.submit_one()

    assert "what was there before is now in" in site.command("restore", tmp_path / "backup")
    async with site.serve() as controller:
        assert await controller.uuids() == [early]

    site.command("restore", *site.directory.glob("replaced-*/*.db"))
    async with site.serve() as controller:
        assert await controller.uuids() == [early, late]


async def test_a_log_left_by_a_crash_is_not_applied_to_what_is_restored(tmp_path):
    site = Site(tmp_path / "state")
    async with site.serve() as controller:
        await controller.run(await controller.submit_one(), output=b"hello")
        before = await everything(controller)
        site.command("backup", tmp_path / "backup")
        await controller.submit(*[TRUE] * 100)
        log = (site.directory / "controller.db-wal").read_bytes()
    (site.directory / "controller.db-wal").write_bytes(log)

    site.command("restore", tmp_path / "backup")

    async with site.serve() as controller:
        assert await everything(controller) == before


async def test_it_does_not_restore_under_a_running_service(tmp_path, postgres):
    with file_lock((site := Site(tmp_path / "sqlite")).settings):
        assert "already running" in site.command("restore", RELEASED, status=1)
    async with (site := Site(tmp_path / "other", postgres.new_database())).serve() as controller:
        assert "another service is using" in site.command("restore", RELEASED, status=1)
        assert await controller.uuids() == []


@pytest.mark.parametrize("content", [b"", b"my notes\n", RELEASED.read_bytes()[:20_000]], ids=len)
async def test_what_is_no_whole_backup_changes_nothing(tmp_path, content):
    async with (site := Site(tmp_path / "state")).serve() as controller:
        uuid = await controller.submit_one()
    (tmp_path / "backup").write_bytes(content)

    assert "not a backup, or is damaged" in site.command("restore", tmp_path / "backup", status=1)

    async with site.serve() as controller:
        assert await controller.uuids() == [uuid]


async def test_a_backup_replaces_an_earlier_one_but_no_other_file(tmp_path):
    site, file = Site(tmp_path / "state"), tmp_path / "backup"
    config = site.config.read_text()
    async with site.serve() as controller:
        file.touch()  # as mktemp leaves it
        site.command("backup", file)
        uuid = await controller.submit_one()
        site.command("backup", file)
        assert "will not be replaced" in site.command("backup", site.config, status=1)

    assert site.config.read_text() == config
    assert uuid.encode() in file.read_bytes()


async def test_a_backup_that_cannot_be_made_says_why(tmp_path):
    site = Site(tmp_path / "state")
    assert "missing or empty" in site.command("backup", tmp_path / "backup", status=1)
    async with site.serve():
        assert "No such file" in site.command("backup", tmp_path / "typo/backup", status=1)
        assert "own files" in site.command("backup", site.directory / "controller.db", status=1)


@pytest.mark.parametrize(
    ("url", "status"),
    [
        ("mysql://me:marked@127.0.0.1/db", 2),
        ("postgresql://me:marked%@127.0.0.1/db", 2),
        ("postgresql://me:a@marked@127.0.0.1/db", 2),
        ("postgresql://me:a/marked@127.0.0.1/db", 2),
        ("postgresql://arvados:marked@127.0.0.1:{port}/postgres", 1),
    ],
)
def test_a_bad_url_is_explained_without_its_password(tmp_path, postgres, url, status):
    site = Site(tmp_path / "state", url.format(port=postgres.port))
    message = site.command("backup", tmp_path / "backup", status)
    assert ("Dispatch.Database: expected a URL" if status == 2 else "authentication") in message
    assert "marked" not in message
