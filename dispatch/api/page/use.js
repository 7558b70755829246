// What containers have used, beside what they asked for.

import { h } from "./dom.js";
import { panel, piece, table } from "./parts.js";
import { counted, dollars, number, size } from "./words.js";

const vcpus = (amount) => number(amount, 2);

const gauge = (used, whole, format) => [
  `${format(used)} of ${format(whole)}`,
  h("div.bar.thin", piece(Math.min(used / whole, 1), `var(--${used > whole ? "warn" : "accent"})`)),
];

/** RightSize may have given the attempt less than the container asked for. */
export function attemptUse({ runtime_constraints: asked, mounts }, attempt) {
  const mean = (seconds) =>
    seconds == null || !attempt.run_seconds ? null : seconds / attempt.run_seconds;
  const rows = [
    ["vCPUs, on average", mean(attempt.cpu_seconds), attempt.vcpus, asked.vcpus, vcpus],
    ["RAM, at its peak", attempt.peak_ram, attempt.ram, asked.ram, size],
    ["Scratch, at its peak", attempt.peak_scratch, ...twice(mounts["/tmp"]?.capacity), size],
    ["GPUs, on average", mean(attempt.gpu_seconds), ...twice(asked.gpu?.device_count), vcpus],
  ].filter(([, used, given]) => used != null && given);
  const columns = [
    { title: "Resource", cell: ([name]) => name },
    {
      title: "Used",
      kind: "wide",
      cell: ([, used, given, , format]) => gauge(used, given, format),
    },
    { title: "Asked for", kind: "number", cell: ([, , , asked, format]) => format(asked) },
  ];
  return (
    rows.length > 0 &&
    panel(
      `Use in attempt ${attempt.number}`,
      table(rows, ([name]) => name, columns),
      attempt.size_reason ? h("p.muted", `Its size: ${attempt.size_reason}`) : null,
    )
  );
}

const twice = (amount) => [amount, amount];

/** The items are those of `dispatch sizes`. */
export const batchUse = (items) =>
  items.length > 0 &&
  panel(
    "Use against request",
    table(items, (it) => JSON.stringify([it.kind, it.asked]), [
      { title: "Kind", cell: (it) => it.kind },
      {
        title: "vCPUs, on average",
        kind: "labelled",
        cell: (it) => gauge(it.used.vcpus, it.asked.vcpus, vcpus),
      },
      {
        title: "RAM, at its peak",
        kind: "labelled",
        cell: (it) => gauge(it.used.ram, it.asked.ram, size),
      },
      {
        title: "Suggested",
        kind: "labelled",
        cell: ({ suggested: it, reason }) =>
          h("span", { title: reason }, `${counted(it.vcpus, "vCPU")}, ${size(it.ram)}`),
      },
      { title: "Would save", kind: "number", cell: (it) => dollars(it.saving) },
    ]),
  );
