// A browser drops its requests when the network changes, and never asks for a module again.

const RETRY_AFTER = 2000;

import("./main.js").catch((error) => {
  document.body.textContent = `The page could not be loaded, and will try again: ${error.message}`;
  setTimeout(() => location.reload(), RETRY_AFTER);
});
