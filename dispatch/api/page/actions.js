// The buttons that change something. The page itself shows a change that worked; a notice says
// only what the page cannot, and names its subject.

import { byId, h, render } from "./dom.js";
import { post } from "./requests.js";
import { counted } from "./words.js";

const MANAGEMENT = "arvados/v1/dispatch";
const FROM_HERE = { reason: "dashboard" };
const AT_ONCE = 5000; // containers of a batch in one request

let refresh;
let visit = 0; // rises when the user moves to another subject
let stateAtNotice;

export const onChange = (callback) => (refresh = callback);

export function forgetNotice() {
  visit += 1;
  render(byId("notice"));
}

/** A notice goes when its subject moves on from the state in which the change left it. */
export function noticeState(state) {
  stateAtNotice ??= state;
  if (state !== stateAtNotice) render(byId("notice"));
  stateAtNotice = state;
}

/** `change` may return a notice. A failure is shown even after the user has moved on. */
export function button(label, { subject, change, question, ...attributes }) {
  async function onclick() {
    if (question && !confirm(question)) return;
    const began = visit;
    const notice = await change().then(
      (text) => text && began === visit && h("p.notice", text),
      (error) => h("p.problem", `“${label}” failed for ${subject}: ${error.message}.`),
    );
    if (notice || began === visit) render(byId("notice"), notice || null);
    stateAtNotice = null;
    refresh();
  }
  return h("button", { ...attributes, onclick, "data-key": `${label} ${subject}` }, label);
}

async function countChanged(action, selection, team) {
  let [total, cursor] = [0, ""];
  do {
    const body = { ...selection, limit: AT_ONCE, cursor };
    const answer = await (await post(`dispatch/v1/${action}`, { team }, body)).json();
    [total, cursor] = [total + answer.changed, answer.cursor];
  } while (cursor);
  return total;
}

export function cancelContainer({ uuid, name }, standalone) {
  const subject = name || uuid;
  async function change() {
    if (!standalone) {
      await post(`${MANAGEMENT}/containers/kill`, { container_uuid: uuid, ...FROM_HERE });
    } else if (!(await countChanged("cancel", { uuids: [uuid] }))) {
      return `Nothing was done: ${subject} had already ended or been cancelled.`;
    }
  }
  const question = `Cancel ${subject}? What it has done so far is lost.`;
  return button("Cancel container", { subject, change, question, class: "bad" });
}

export function retryContainer({ uuid, name }) {
  const subject = name || uuid;
  const change = async () =>
    !(await countChanged("retry", { uuids: [uuid] })) &&
    `Nothing was done: ${subject} has already been retried, waits for one that failed, or is a replica.`;
  return button("Retry container", { subject, change });
}

function onBatch(label, action, done, { batch, team }, attributes) {
  const subject = `the batch “${batch}”`;
  const change = async () =>
    `${done} ${counted(await countChanged(action, { batch }, team), "container")} of ${subject}.`;
  return button(label, { subject, change, ...attributes });
}

export const cancelBatch = (it) =>
  onBatch("Cancel batch", "cancel", "Cancelled", it, {
    question: `Cancel all that waits or runs in the batch “${it.batch}”?`,
    class: "bad",
  });

export const retryBatch = (it) =>
  onBatch("Retry failed and cancelled", "retry", "Queued", it, {
    question: `Run again all that failed or was cancelled in the batch “${it.batch}”?`,
  });

export function setBehavior({ instance: id, idle_behavior: current }, behavior, label) {
  async function change() {
    await post(`${MANAGEMENT}/instances/${behavior}`, { instance_id: id, ...FROM_HERE });
  }
  return button(label, { subject: id, change, "aria-pressed": `${current === behavior}` });
}
