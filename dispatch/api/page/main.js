// Signing in, following the address, and keeping the page up to date.

import { forgetNotice, noticeState, onChange } from "./actions.js";
import { changed, href, readAddress } from "./address.js";
import { batch, batches } from "./batches.js";
import { container } from "./container.js";
import { containers } from "./containers.js";
import { byId, h, render } from "./dom.js";
import { instance, instances } from "./instances.js";
import { overview } from "./overview.js";
import { heading } from "./parts.js";
import { Poll, Refused, forgetToken, get, hasToken, keepToken } from "./requests.js";
import { service, services } from "./services.js";
import { teams } from "./teams.js";
import { duration, sentence } from "./words.js";

/**
 * A page takes the address and the service's status. It gives its `title` and `content`, and may
 * give the `state` of its subject, and a function to call once it is `drawn`.
 */
const PAGES = {
  overview,
  containers,
  container,
  batches,
  batch,
  instances,
  instance,
  services,
  service,
  teams,
};
const MENU = [
  { label: "Overview", pages: ["overview"] },
  { label: "Containers", pages: ["containers", "container"] },
  { label: "Batches", pages: ["batches", "batch"], isFor: (it) => it.standalone },
  { label: "Instances", pages: ["instances", "instance"], isFor: (it) => it.may.operate },
  { label: "Services", pages: ["services", "service"], isFor: (it) => it.standalone },
  { label: "Teams", pages: ["teams"], isFor: (it) => it.has_teams },
];
const WARN_AFTER = 2500;
const STATUS_TIMEOUT = 15_000;
const TYPING_PAUSE = 250;

const main = byId("main");
let status; // null until the service has accepted the token
let silence; // why the service does not answer, while it does not
let failure; // why this page cannot be read, while it cannot
let drawn; // the subject and page number that are on the screen, and when they were read
let typing;

// A late answer brings the warning but is still waited for, so the page works on a slow network.
const statusPoll = new Poll(async (isWanted) => {
  const warning = setInterval(() => isWanted() && noteSilence(new Error("late")), WARN_AFTER);
  try {
    const answer = await get("dashboard/status", {}, { timeout: STATUS_TIMEOUT });
    if (!isWanted()) return;
    const [isFirst, wasSilent] = [!status, silence];
    [status, silence] = [answer, null];
    if (isFirst) pagePoll.start();
    else if (wasSilent) pagePoll.hurry();
    drawFrame();
  } catch (error) {
    if (isWanted()) ([401, 403].includes(error.status) ? signOut : noteSilence)(error);
  } finally {
    clearInterval(warning);
  }
});

function noteSilence(error) {
  silence = error;
  drawFrame();
}

const pagePoll = new Poll(async (isWanted) => {
  const [address, at] = [readAddress(), Date.now()];
  const page = Object.hasOwn(PAGES, address.page) ? PAGES[address.page] : noSuchPage;
  try {
    const view = await page(address, status);
    if (!isWanted()) return;
    draw(view, subjectOf(address));
    [drawn, failure] = [{ subject: subjectOf(address), page: address.options.page, at }, null];
  } catch (error) {
    if (!isWanted()) return;
    failure = error;
  }
  drawFrame();
}, 4);

const subjectOf = ({ page, subject }) => href(page, subject);

const noSuchPage = () => ({ title: "No such page", content: heading("There is no such page") });

function draw({ title, content, state, drawn: whenDrawn }, subject) {
  const hadFocus = main.contains(document.activeElement);
  document.title = `${title} · dispatch`;
  render(main, h("div.page", { "data-key": subject }, content));
  if (hadFocus && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
  if (!drawn && history.state?.scroll) scrollTo(0, history.state.scroll);
  noticeState(state);
  whenDrawn?.();
}

function drawFrame() {
  byId("dashboard").hidden = false;
  byId("sign-in").hidden = true;
  main.classList.toggle("stale", Boolean(silence || failure));
  const problems = [staleness(), ...(silence ? [] : status.problems.map(sentence))];
  render(
    byId("problems"),
    problems.filter(Boolean).map((text) => h("p.problem", text)),
  );
  if (!status) return;
  const { page } = readAddress();
  const links = MENU.filter(({ isFor }) => isFor?.(status) ?? true).map(({ label, pages }) =>
    h("a", { href: href(pages[0]), "aria-current": pages.includes(page) && "page" }, label),
  );
  render(byId("pages"), links);
  const { name, team } = status.caller;
  const cluster = status.standalone ? "" : `Arvados cluster ${status.cluster}`;
  render(byId("caller"), team ? `${name}, team ${team}` : cluster);
}

function staleness() {
  const age =
    drawn && ` What is shown is ${duration(Math.round((Date.now() - drawn.at) / 1000))} old.`;
  const why = silence instanceof Refused ? ` (${silence.message})` : "";
  if (silence) return `The service does not answer${why}.${age ?? ""}`;
  return failure && `This page cannot be read: ${failure.message}.${age ?? ""}`;
}

function followAddress() {
  const address = readAddress();
  clearTimeout(typing);
  if (address.token !== undefined) {
    const rest = href(address.page, address.subject, address.options);
    history.replaceState(null, "", rest === "#overview" ? location.pathname : rest);
    keepToken(address.token);
    clear();
  }
  if (!hasToken()) return signOut();
  if (!status) return statusPoll.start();
  if (drawn?.subject !== subjectOf(address)) {
    drawn = failure = null;
    forgetNotice();
    render(main, h("p.muted", "Loading…"));
    main.focus({ preventScroll: true });
  }
  if (address.options.page !== drawn?.page) scrollTo(0, 0);
  for (const field of main.querySelectorAll("input")) field.value = address.options.q ?? "";
  drawFrame();
  pagePoll.start();
}

function clear() {
  statusPoll.stop();
  pagePoll.stop();
  status = silence = failure = drawn = null;
  forgetNotice();
  render(main);
}

/** The address stays, so that signing in leads to it. */
function signOut(error) {
  const lead = status ? "You were signed out: " : "";
  forgetToken();
  clear();
  document.title = "dispatch";
  byId("dashboard").hidden = true;
  byId("sign-in").hidden = false;
  render(byId("refusal"), error && `${sentence(lead + error.message)}.`);
  byId("token").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(byId("token").value);
  event.target.reset();
  followAddress();
});

byId("find").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = href("containers", "", { q: byId("find-text").value.trim() });
  event.target.reset();
});

// A list's filter. Typing changes the address, and adds nothing to the history.
main.addEventListener("input", ({ target }) => {
  clearTimeout(typing);
  history.replaceState(null, "", changed({ q: target.value.trim() || null }));
  typing = setTimeout(() => pagePoll.start(), TYPING_PAUSE);
});

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input")) {
    event.preventDefault();
    byId("find-text").focus();
  }
});

// Back finds the page empty, so the browser cannot restore its position by itself.
addEventListener("click", () => history.replaceState({ scroll: scrollY }, ""));
document.addEventListener("visibilitychange", () => status && pagePoll.start());
byId("sign-out").addEventListener("click", () => signOut());
addEventListener("hashchange", followAddress);
onChange(() => status && pagePoll.start());
followAddress();
