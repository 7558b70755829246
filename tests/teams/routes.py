"""Every route, and who may use it. The test that walks them fails on one that is not here."""

from typing import NamedTuple

ANYONE = None  # it needs no token, and holds no data
READ = {"viewer", "user", "admin", "management", "root"}
CANCEL = {"user", "admin", "management", "root"}
WRITE = {"user", "admin", "root"}
OPERATE = {"admin", "management", "root"}
ADMIN = {"admin", "root"}


class Probe(NamedTuple):
    """A request that names something of the team `theirs`, by {uuid}, {name} or {batch}.

    Sent by a user or viewer of another team, it must reveal nothing of that, and change nothing.
    """

    roles: set[str] | None
    query: str = ""
    body: str = ""


ROUTES = {
    "GET /arvados/v1/api_client_authorizations/current": Probe(ADMIN),
    "GET /arvados/v1/containers": Probe(READ),
    "POST /arvados/v1/containers": Probe(READ),
    "GET /arvados/v1/containers/{uuid}": Probe(READ),
    "POST /arvados/v1/containers/{uuid}": Probe(READ),
    "PUT /arvados/v1/containers/{uuid}": Probe(WRITE, 'container={"state":"Cancelled"}'),
    "POST /arvados/v1/containers/{uuid}/lock": Probe(ADMIN),
    "POST /arvados/v1/containers/{uuid}/unlock": Probe(ADMIN),
    #
    "POST /dispatch/v1/submit": Probe(WRITE, body='{"command": ["true"], "after": "{uuid}"}'),
    "GET /dispatch/v1/containers/{uuid}/output": Probe(READ),
    "GET /dispatch/v1/containers/{uuid}/exec": Probe(WRITE),
    "GET /dispatch/v1/ssh": Probe(ADMIN, "instance_id={instance}"),
    "GET /dispatch/v1/uploads/{digest}": Probe(WRITE),
    "POST /dispatch/v1/uploads": Probe(WRITE, body="{}\n"),
    "GET /dispatch/v1/containers/{uuid}/files": Probe(READ),
    "GET /dispatch/v1/containers/{uuid}/download": Probe(READ),
    "POST /dispatch/v1/cancel": Probe(CANCEL, body='{"batch": "{batch}"}'),
    "POST /dispatch/v1/retry": Probe(WRITE, body='{"uuids": ["{uuid}"]}'),
    "GET /dispatch/v1/batches": Probe(READ),
    "GET /dispatch/v1/steps": Probe(READ, "batch={batch}"),
    "GET /dispatch/v1/cost": Probe(READ, "by_label=classified"),
    "GET /dispatch/v1/budgets": Probe(READ),
    "POST /dispatch/v1/budgets": Probe(WRITE, body='{"batch": "{batch}", "budget": 1}'),
    "GET /dispatch/v1/services": Probe(READ),
    "POST /dispatch/v1/services": Probe(WRITE),
    "GET /dispatch/v1/services/{name}": Probe(READ),
    "DELETE /dispatch/v1/services/{name}": Probe(WRITE),
    "GET /dispatch/v1/discovery": Probe(READ, "service={name}"),
    "GET /dispatch/v1/sizes": Probe(READ),
    "GET /dispatch/v1/tokens": Probe(ADMIN),
    "POST /dispatch/v1/tokens": Probe(ADMIN),
    "DELETE /dispatch/v1/tokens/{name}": Probe(ADMIN),
    #
    "GET /v1/tasks/service-info": Probe(READ),
    **{
        route.replace(" ", f" {base}"): probe
        for base in ("/ga4gh/tes/v1", "/v1")
        for route, probe in {
            "GET /service-info": Probe(READ),
            "GET /tasks": Probe(READ, "view=FULL"),
            "POST /tasks": Probe(WRITE),
            "GET /tasks/{uuid}": Probe(READ, "view=FULL"),
            "POST /tasks/{uuid}:cancel": Probe(CANCEL),
        }.items()
    },
    #
    "GET /arvados/v1/dispatch/containers": Probe(READ),
    "GET /arvados/v1/dispatch/container": Probe(READ, "container_uuid={uuid}"),
    "POST /arvados/v1/dispatch/containers/kill": Probe(CANCEL, "container_uuid={uuid}"),
    "GET /arvados/v1/dispatch/instances": Probe(OPERATE),
    "POST /arvados/v1/dispatch/instances/{action}": Probe(OPERATE, "instance_id={instance}"),
    "* //arvados/v1/dispatch/{rest}": Probe(ANYONE),
    "GET /metrics": Probe(OPERATE),
    "GET /metrics.json": Probe(OPERATE),
    "GET /_health/ping": Probe(READ),
    "GET /dashboard/status": Probe(READ),
    "GET /dashboard/overview": Probe(READ),
    "GET /dashboard/containers": Probe(READ, "q={name}"),
    "GET /dashboard/container": Probe(READ, "container_uuid={uuid}"),
    "GET /dashboard/files": Probe(READ, "container_uuid={uuid}"),
    "GET /dashboard/teams": Probe(READ),
    "GET /dashboard/batches": Probe(READ),
    "GET /dashboard/batch": Probe(READ, "batch={batch}"),
    "GET /dashboard/instances": Probe(OPERATE),
    "GET /dashboard/instance": Probe(OPERATE, "instance_id={instance}"),
}
