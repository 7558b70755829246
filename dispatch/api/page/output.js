// The end of one attempt's output, followed as it grows.

import { h, save } from "./dom.js";
import { request } from "./requests.js";
import { size } from "./words.js";

const KEPT = 128 * 1024;
const CUT_BY_RUNNER = 16 * 2 ** 20; // as HEAD in runner/output.py
const CONTROLS = new RegExp(
  [
    "\x1b[\\]PX^_][^\x07\x1b\n]*(\x07|\x1b\\\\)?", // a link or a window title
    "\x1b\\[[0-?]*[ -/]*[@-~]?", // a colour or a movement
    "\x1b[ -/]*[0-~]?", // a choice of character set, as from tput sgr0
    "[\x00-\x07\x0b\x0c\x0e-\x1f\x7f]",
  ].join("|"),
  "g",
);

let current;

/** Reads what is new. The same object is given for as long as the attempt is the same. */
export async function outputOf(uuid, { number, output_size: stored }) {
  if (current?.key !== `${uuid}.${number}`) current = new Output(uuid, number);
  const output = current;
  await output.read(stored);
  return output;
}

/** As a terminal would leave it: of a line that was written over, only the last version stays. */
const plain = (text) =>
  text
    .replace(CONTROLS, "")
    .split("\n")
    .map((line) => line.split("\r").findLast(Boolean) ?? "")
    .map((line) => (line.includes("\b") ? erased(line) : line))
    .join("\n");

function erased(line) {
  const kept = [];
  for (const it of line) it === "\b" ? kept.pop() : kept.push(it);
  return kept.join("");
}

class Output {
  #path;
  #attempt;
  #node = new Text(); // changed only at its ends, so that a selection in it survives
  #decoder = new TextDecoder();
  #stored = 0;
  #offset = 0;
  #lines = ""; // whole lines, ready to show
  #rest = ""; // the line that is still being written, as it came
  #dropped = 0; // characters at the start of the node that are no longer in #lines
  #isCut = false;

  constructor(uuid, attempt) {
    this.key = `${uuid}.${attempt}`;
    this.#path = `dispatch/v1/containers/${encodeURIComponent(uuid)}/output`;
    this.#attempt = attempt;
  }

  async read(stored) {
    this.#stored = stored;
    while (this.#offset < stored && !this.#isPaused) {
      const from = this.#offset;
      const offset = this.#isInUse ? from : Math.max(from, stored - KEPT);
      const bytes = await this.#fetch(offset);
      if (this.#offset !== from || !bytes.byteLength) return; // another read got there first
      if (offset > from) this.#drop(this.#lines.length, "");
      this.#append(this.#decoder.decode(bytes, { stream: true }));
      this.#offset = offset + bytes.byteLength;
    }
  }

  panel() {
    const notes = [
      this.#isCut && `This is only the end of ${size(this.#stored)}.`,
      this.#stored >= CUT_BY_RUNNER &&
        "The container wrote too much: only its first 16 MiB and its last 1 MiB are stored.",
      this.#isPaused && "Scroll to the end, with nothing selected, to follow it again.",
    ];
    return h(
      "section.panel.output",
      { "aria-label": "Output", "data-key": this.key },
      h(
        "div.heading",
        h("h2", `Output of attempt ${this.#attempt}`),
        this.#stored > 0 && h("button", { onclick: () => this.#download() }, "Download"),
      ),
      h("p.muted", notes.filter(Boolean).join(" ")),
      h("pre", { tabindex: 0, "data-unmanaged": true }),
    );
  }

  draw() {
    const [box, node] = [document.querySelector(".output pre"), this.#node];
    const follows = node.parentNode !== box || !this.#isInUse;
    if (node.parentNode !== box) box.append(node);
    node.deleteData(0, this.#dropped);
    this.#dropped = 0;
    const [shown, text] = [node.data, this.#lines + plain(this.#rest)];
    let same = 0;
    while (same < shown.length && shown[same] === text[same]) same += 1;
    if (shown !== text) node.replaceData(same, shown.length, text.slice(same));
    box.classList.toggle("empty", !text);
    if (follows) box.scrollTop = box.scrollHeight;
  }

  /** Whether the user has scrolled up in it, or has selected some of it. */
  get #isInUse() {
    const [box, selection] = [this.#node.parentNode, getSelection()];
    if (!box?.isConnected) return false;
    const isSelected = !selection.isCollapsed && selection.containsNode(this.#node, true);
    return isSelected || box.scrollTop + box.clientHeight < box.scrollHeight - 8;
  }

  get #isPaused() {
    return this.#lines.length > 4 * KEPT && this.#isInUse;
  }

  #append(text) {
    const all = this.#rest + text;
    const end = all.lastIndexOf("\n") + 1;
    this.#lines += plain(all.slice(0, end));
    this.#rest = all.slice(end);
    if (this.#rest.length > KEPT) this.#drop(this.#lines.length, this.#rest.slice(-KEPT));
    if (this.#lines.length > KEPT && !this.#isInUse)
      this.#drop(this.#lines.length - KEPT, this.#rest);
  }

  #drop(count, rest) {
    [this.#lines, this.#rest, this.#isCut] = [this.#lines.slice(count), rest, true];
    this.#dropped += count;
  }

  async #fetch(offset) {
    return (await request(this.#path, { attempt: this.#attempt, offset })).arrayBuffer();
  }

  async #download() {
    const parts = [];
    for (let offset = 0; offset < this.#stored && parts.at(-1)?.byteLength !== 0;) {
      parts.push(await this.#fetch(offset));
      offset += parts.at(-1).byteLength;
    }
    save(new Blob(parts), `${this.key}.log`);
  }
}
