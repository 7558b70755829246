// The part of the URL after #. Its first name is the page, and the others are that page's options:
// #containers&status=failed&page=2, or #container=UUID&attempt=1.

export function readAddress() {
  // Here a + is itself, as it may be in a token or a name.
  const pairs = [...new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B"))];
  const token = pairs.find(([name]) => name === "token")?.[1];
  const [[page, subject] = ["overview", ""], ...options] = pairs.filter(([it]) => it !== "token");
  return { token, page, subject, options: Object.fromEntries(options) };
}

/** Options that are null or undefined are left out. */
export function href(page, subject = "", options = {}) {
  const pairs = [[page, subject], ...Object.entries(options).filter(([, value]) => value != null)];
  const words = pairs.map(([name, value]) =>
    [name, ...(value === "" ? [] : [value])].map(encodeURIComponent).join("="),
  );
  return `#${words.join("&")}`;
}

/** The present address with some options changed. Any other change leads back to page 1. */
export function changed(changes) {
  const { page, subject, options } = readAddress();
  return href(page, subject, { ...options, page: null, ...changes });
}
