// Numbers and endings in words, as the commands print them.

export const number = (value, maximumFractionDigits = 3) =>
  value.toLocaleString("en", { maximumFractionDigits });
export const percent = (part) => `${Math.round(part * 100)}%`;
export const counted = (count, one, many = `${one}s`) =>
  `${number(count)} ${count === 1 ? one : many}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const date = (text) => text && new Date(text).toLocaleString();

export function ago(text) {
  const minutes = Math.floor((Date.now() - new Date(text)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

/** With as many decimals as it takes, so that a small amount does not read as nothing. */
export function dollars(amount) {
  const digits = amount >= 1 || !amount ? 2 : Math.min(1 - Math.floor(Math.log10(amount)), 9);
  const decimals = { minimumFractionDigits: digits, maximumFractionDigits: digits + (amount < 1) };
  return `$${amount.toLocaleString("en", decimals)}`;
}

export function size(bytes) {
  const [base, suffix] = bytes % 1e6 === 0 && bytes % 2 ** 20 ? [1000, "B"] : [1024, "iB"];
  const power = [4, 3, 2, 1].find((power) => bytes >= base ** power);
  return power ? `${number(bytes / base ** power, 1)} ${"KMGT"[power - 1]}${suffix}` : `${bytes} B`;
}

export function duration(exact) {
  const seconds = Math.round(exact);
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  if (!hours && !minutes) return `${number(exact, exact < 10 ? 1 : 0)} s`;
  const parts = hours ? { h: hours, min: minutes } : { min: minutes, s: seconds % 60 };
  return Object.entries(parts)
    .flatMap(([unit, count]) => (count ? [count, unit] : []))
    .join(" ");
}

const CAUSES = {
  out_of_memory: "out of memory",
  time_limit: "time limit reached",
  bad_image: "bad image",
  start_failed: "could not start",
  service_unavailable: "a service was unavailable",
  input_failed: "an input failed",
  output_failed: "an output failed",
  vm_lost: "VM lost",
  unsatisfiable: "cannot be run here",
};

export function causeInWords({ cause, exit_code: code }) {
  const coded = code != null && {
    exit: `exit code ${code}`,
    signal: `killed by signal ${code - 128}`,
  };
  const named = { ...CAUSES, ...coded };
  return Object.hasOwn(named, cause) ? named[cause] : cause.replaceAll("_", " ");
}

/** The management API words an operator's reason as arvados-dispatch-cloud does. */
export const inPlainWords = (reason) =>
  reason
    .replace("via management API: dashboard", "an operator asked for it in the dashboard")
    .replace("via management API: command line", "an operator asked for it on the command line")
    .replace("via management API", "an operator asked for it");

export function whyItEnded(ending) {
  const [{ cause, detail }, words] = [ending, causeInWords(ending)];
  if (detail.toLowerCase().startsWith(cause === "signal" ? "killed" : words.toLowerCase())) {
    return detail;
  }
  return detail ? `${words}: ${detail}` : words;
}
