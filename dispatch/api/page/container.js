// One container: how it stands, what it asked for, its attempts and their output.

import { cancelContainer, retryContainer } from "./actions.js";
import { changed } from "./address.js";
import { explain, isOver, priorityOf, statusOf } from "./containers.js";
import { h } from "./dom.js";
import { files } from "./files.js";
import { outputOf } from "./output.js";
import { badge, batchLink, facts, heading, inBatch, instanceName, link } from "./parts.js";
import { listLink, panel, table } from "./parts.js";
import { getIfAny } from "./requests.js";
import { attemptUse } from "./use.js";
import { counted, date, dollars, duration, size, whyItEnded } from "./words.js";

export async function container({ subject: uuid, options }, status) {
  const it = await getIfAny("dashboard/container", { container_uuid: uuid });
  if (!it) {
    const why = status.standalone
      ? "There is no such container. One that has ended is deleted after Dispatch.Retention."
      : "It is not in the queue. The Arvados cluster keeps the containers that have ended.";
    return { title: uuid, content: [heading(uuid), h("p", why)] };
  }
  const attempts = it.attempts ?? [];
  const attempt = attempts.find(({ number }) => `${number}` === options.attempt) ?? attempts.at(-1);
  const output = attempt && (await outputOf(uuid, attempt));
  const title = (it.name || uuid) + (it.array_index == null ? "" : ` [${it.array_index}]`);
  const summary = h(
    "div.summary",
    heading(title, badge(statusOf(it))),
    explain(it) && h("p.status", explain(it)),
    h("p.buttons", buttons(it, status)),
  );
  const details = h(
    "div.stack",
    panel("Details", facts(factsOf(it, status))),
    attempts.length > 0 && panel("Attempts", attemptTable(attempts, status)),
    attempt && attemptUse(it, attempt),
    await files(it, options),
  );
  return {
    title,
    content: h("div.container", summary, output?.panel(), details),
    state: `${statusOf(it)} ${attempts.length}`,
    drawn: () => output?.draw(),
  };
}

function buttons(it, { standalone, may }) {
  if (isOver(it)) return standalone && may.write && it.exit_code !== 0 && retryContainer(it);
  const canBeStopped = may.cancel && (standalone || it.instance) && statusOf(it) !== "stopping";
  return canBeStopped ? cancelContainer(it, standalone) : null;
}

const factsOf = (it, status) => ({
  UUID: it.uuid,
  Batch: it.batch && batchLink(it, status),
  Team: it.team,
  Instance: it.instance && instanceName(it.instance, status),
  "Last attempt": !isOver(it) && it.ending && whyItEnded(it.ending),
  "Runs after": it.after?.map((name) => [
    listLink({ q: name.replace(/\[.*\]$/, ""), ...(it.batch && inBatch(it, status)) }, name),
    " ",
  ]),
  Command: it.command?.length > 0 && h("code", it.command.map(quoted).join(" ")),
  Image: it.container_image,
  Needs: needs(it),
  "Best types": it.instance_types?.join(", "),
  Priority: priorityOf(it),
  Submitted: date(it.created_at),
  Started: date(it.started_at),
  Ended: date(it.finished_at),
  Cost: "cost" in it && dollars(it.cost),
});

const quoted = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

function needs({ runtime_constraints: { vcpus, ram, gpu }, mounts, ports = [] }) {
  return [
    counted(vcpus, "vCPU"),
    `${size(ram)} RAM`,
    ...Object.values(mounts).map((mount) => `${size(mount.capacity)} scratch`),
    ...(gpu?.device_count ? [counted(gpu.device_count, "GPU")] : []),
    ...ports.map((port) => `port ${port}`),
  ].join(", ");
}

const attemptTable = (attempts, status) =>
  table(attempts, (it) => it.number, [
    {
      title: "Output",
      cell: (it) => link(changed({ attempt: it.number }), `Attempt ${it.number}`),
    },
    {
      title: "Instance",
      cell: (it) =>
        it.instance && [instanceName(it.instance, status), ` ${it.instance_type ?? ""}`],
    },
    { title: "Time", kind: "number", cell: (it) => duration(it.seconds) },
    { title: "Cost", kind: "number", cell: (it) => dollars(it.cost) },
    { title: "Ending", cell: (it) => it.ending && whyItEnded(it.ending) },
  ]);
