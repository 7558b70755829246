"""The dashboard in Chromium, before a running service."""

import json
import re
import signal
import ssl
import subprocess
from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from tests.dashboard.pages import (
    badge,
    button,
    choose,
    link,
    names,
    panel,
    title,
    visit,
)
from tests.support.fake_ec2 import error
from tests.support.programs import require

MENU = {"small": {"VCPUs": 2, "RAM": "8GB", "Price": 3.6}}
ONE_VM = {"CloudVMs": {"MaxInstances": 1, "TimeoutIdle": "10m"}}


def script(name, text, **more):
    return {"name": name, "command": ["sh", "-c", text], **more}


async def test_a_batch_is_watched_from_its_waiting_to_its_failures_and_cost(page, serve, release):
    service = serve(InstanceTypes=MENU, Containers=ONE_VM)
    await visit(page, service)
    await expect(panel(page, "Instances")).to_contain_text("No instances")
    gate = f"echo begun; until [ -e {release} ]; do sleep 0.1; done; echo ended"
    service.submit(
        script("first", gate, vcpus=2),
        script("good", "true", vcpus=2),
        script("bad", "echo no such sample >&2; exit 3", vcpus=2),
        script("last", "true", after=["good", "bad"]),
        batch="monday",
    )

    await expect(panel(page, "Containers")).to_contain_text("1 running3 waiting")
    await expect(panel(page, "Waiting")).to_contain_text(re.compile(r"2No .* MaxInstances \(1\)"))
    await expect(panel(page, "Pool")).to_contain_text("1 VM ·")
    await link(panel(page, "Waiting"), "2").click()
    await expect(names(page)).to_have_text(["good", "bad"])
    await page.go_back()
    await link(panel(page, "Waiting"), "1").click()
    await expect(panel(page, "Results")).to_contain_text("Waiting for good, bad to succeed")
    await page.go_back()

    await page.get_by_title("first: running").first.click()
    await expect(page.locator("pre")).to_have_text("begun\n")
    release.touch()
    await expect(page.locator("pre")).to_have_text("begun\nended\n")
    await page.go_back()

    await expect(panel(page, "Waiting")).to_contain_text("Nothing is waiting")
    await expect(panel(page, "Price")).to_contain_text("$3.60 an hour")
    await expect(panel(page, "Cost")).to_contain_text(re.compile(r"\$0\.0*[1-9]\d* so far"))
    await expect(panel(page, "Failed")).to_contain_text("1Dependency failedmonday just nowlast")
    await link(panel(page, "Failed"), "bad").click()
    await expect(page.locator("pre")).to_have_text("no such sample\n")
    await link(page, "monday").click()
    await expect(panel(page, "Progress")).to_contain_text("4 in all2 succeeded2 failed")


async def test_by_keyboard_a_vm_is_held_and_drained_and_its_container_cancelled(page, serve):
    service = serve(InstanceTypes=MENU, Containers=ONE_VM)
    service.submit(script("long", "sleep 600", priority=600))
    await visit(page, service)
    await expect(page.get_by_title("long: running").first).to_be_visible()
    [vm] = [entry["instance"] for entry in service.instances()]

    await choose(page, link(panel(page, "Instances"), vm))
    for name in ("Hold", "Drain"):
        await choose(page, button(page, name))
        await expect(button(page, name)).to_have_attribute("aria-pressed", "true")
        await expect(button(page, name)).to_be_focused()
        assert service.instances()[0]["idle_behavior"] == name.lower()
    await expect(page.get_by_text("an operator asked for it in the dashboard")).to_be_visible()
    await choose(page, link(panel(page, "Runs"), "long"))
    await choose(page, button(page, "Cancel container"))

    await expect(badge(page)).to_have_text("cancelled")
    await expect(page.get_by_role("main")).to_be_focused()
    await expect(panel(page, "Details")).to_contain_text("Priority600")
    await link(page, "Overview").click()
    await expect(panel(page, "Failed")).to_contain_text("No failure is on record.1 cancelled")
    await expect(panel(page, "Instances")).to_contain_text("No instances")


async def test_signing_in_a_stall_and_a_changed_token(page, serve):
    service = serve(InstanceTypes=MENU, ManagementToken="")
    [line] = service.logged("dashboard")
    assert str(service.state / "credentials.json") in line["Hint"]
    token = json.loads((service.state / "credentials.json").read_text())["management_token"]
    field = page.get_by_label("Management token")

    response = await page.goto(f"{line['URL']}#batches")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    await field.fill("wröng ✓")
    await field.press("Enter")
    await expect(page.get_by_text("The token is wrong")).to_be_visible()
    await field.fill(f"{token} ")
    await field.press("Enter")
    await expect(title(page)).to_have_text("Batches")

    await button(page, "Sign out").click()
    await expect(page.locator("main")).to_be_empty()
    await expect(field).to_be_focused()

    await page.set_viewport_size({"width": 400, "height": 300})
    await visit(page, service, token=token)
    await panel(page, "Instances").scroll_into_view_if_needed()
    assert page.url == line["URL"]
    assert all(url.startswith(service.url) and token not in url for url in page.requested)
    assert token not in service.log_file.read_text()

    warning = page.get_by_text(re.compile(r"does not answer\. What is shown is \d+ s old"))
    service.process.send_signal(signal.SIGSTOP)
    await expect(warning).to_be_in_viewport()
    service.process.send_signal(signal.SIGCONT)
    await expect(warning).to_be_hidden()

    service.stop()
    service.configure(ManagementToken="another-token-0123456789abcdefghijklmnop")
    service.start()
    await expect(page.get_by_text("You were signed out: the token is wrong")).to_be_visible()


@asynccontextmanager
async def https_proxy(service, prefix, directory):
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    openssl = [require("openssl", "openssl"), *request.split()]
    subprocess.run([*openssl, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    async def forward(request):
        path, body = request.raw_path.removeprefix(prefix), await request.read()
        async with session.request(request.method, path, headers=request.headers, data=body) as it:
            return web.Response(status=it.status, headers=it.headers, body=await it.read())

    app = web.Application()
    app.router.add_route("*", prefix + "/{rest:.*}", forward)
    server = TestServer(app)
    async with ClientSession(service.url) as session:
        await server.start_server(ssl=context)
        yield SimpleNamespace(url=f"https://127.0.0.1:{server.port}{prefix}")
        await server.close()


async def test_with_arvados_behind_an_https_proxy_at_a_quota_and_with_slow_destroys(
    page, site, arvados, release, tmp_path
):
    site.ec2.quota = 1
    uuid = arvados.add(f"wait:{release}")
    async with https_proxy(site.serve(), "/tools/dispatch", tmp_path) as proxy:
        await visit(page, proxy)
        await expect(page.get_by_title(f"{uuid}: running").first).to_be_visible()
        large = arvados.add(runtime_constraints={"vcpus": 8, "ram": 2**30})
        await expect(panel(page, "Waiting")).to_contain_text(re.compile(f"quota.*{large}", re.I))
        await expect(panel(page, "Cost")).to_contain_text("since the service started")
        await expect(panel(page, "Failed")).to_be_hidden()

        site.ec2.upon("destroy", *[error(400, "OperationNotPermitted")] * 1000)
        await link(page, "1 running").click()
        await link(page, uuid).click()
        await button(page, "Cancel container").click()
        await expect(page.get_by_text("It is not in the queue")).to_be_visible()
        assert arvados.state(uuid) == "Cancelled"

        await link(page, "Instances").click()
        await expect(panel(page, "Results")).to_contain_text(re.compile(r"Leaving for \d+ s"))
        await expect(panel(page, "Results")).to_contain_text("so it is still paid for")
        assert all(url.startswith(proxy.url) for url in page.requested)
        await page.goto("about:blank")


async def test_a_team_with_a_budget_a_service_and_files(page, serve, tmp_path):
    teams = {"Teams": {"lab": {"Share": 3, "MonthlyBudget": 200}}}
    service = serve(InstanceTypes=MENU, Dispatch=teams)
    (tmp_path / "reads.txt").write_bytes(reads := b"\xff\n{}\n")
    files = {"input": [f"in={tmp_path}/reads.txt"], "output": ["out/"]}
    step = json.dumps(script("copy", "mkdir out; cp in out/é; : > out/é.empty", **files))
    options = "--team", "lab", "--batch", "b", "--budget", 50
    service.command("submit", "-", *options, input=step)
    (tmp_path / "web.json").write_text(json.dumps(script("web", "sleep 600", vcpus=0.5)))
    service.command("deploy", tmp_path / "web.json", "--team", "lab")

    await visit(page, service, "teams")
    await expect(panel(page, "Results")).to_contain_text(re.compile(r"lab3.* spent of \$200\.00"))
    await link(page, "lab").click()
    await link(page, "b").click()
    await expect(panel(page, "Progress")).to_contain_text("spent of $50.00")
    await expect(panel(page, "Use against request")).to_contain_text(
        re.compile("copy.* of 256 MiB")
    )
    await link(page, "1 succeeded").click()
    await link(page, "copy").click()
    await expect(panel(page, "Use in attempt 1")).to_contain_text(re.compile("peak.* of 256 MiB"))
    await expect(panel(page, "Files")).to_contain_text("in ← the upload reads.txt")
    async with page.expect_download() as download:
        await button(panel(page, "Files"), "Download").first.click()
    assert (await (await download.value).path()).read_bytes() == reads

    await link(page, "Services").click()
    await link(page, "1 of 1").click()
    await expect(panel(page, "Results").locator(".badge")).to_have_text("ready")
    await page.reload()
    await names(page).get_by_role("link").click()
    await expect(badge(page)).to_have_text("running")
