// Numbers and endings in words, as the commands print them.

export const number = (value, maximumFractionDigits = 3) =>
  value.toLocaleString("en", { maximumFractionDigits });
export const percent = (part) => `${Math.round(part * 100)}%`;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const date = (text) => text && new Date(text).toLocaleString();

/** Amounts that stand together get the same decimals by sharing a `scale`. */
export function dollars(amount, scale = amount) {
  const digits = scale >= 1 || !scale ? 2 : scale >= 0.1 ? 3 : scale >= 0.001 ? 4 : 6;
  const decimals = { minimumFractionDigits: digits, maximumFractionDigits: digits };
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
  vm_lost: "VM lost",
};

export function whyItEnded({ cause, exit_code: code, detail }) {
  const coded = { exit: `exit code ${code}`, signal: `killed by signal ${code - 128}` };
  const words = coded[cause] ?? CAUSES[cause] ?? cause;
  if (detail.toLowerCase().startsWith(cause === "signal" ? "killed" : words.toLowerCase())) {
    return detail;
  }
  return detail ? `${words}: ${detail}` : words;
}
