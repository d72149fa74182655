// Asking for the server's token, and keeping it for the life of the tab.

const KEY = `lossd-token ${location.pathname}`; // a proxy may serve several servers from one origin
const [dialog, input, error] = ["token", "token-text", "token-error"].map((id) => document.getElementById(id));
let asking = null;

export const storedToken = () => sessionStorage.getItem(KEY);

/** Whether one was given. Requests that are refused together share one dialog. */
export function askForToken() {
  asking ??= ask().finally(() => (asking = null));
  return asking;
}

async function ask() {
  error.textContent = storedToken() === null ? "" : "That is not this server's token.";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue) sessionStorage.setItem(KEY, input.value.trim());
  input.value = "";
  return Boolean(dialog.returnValue);
}
