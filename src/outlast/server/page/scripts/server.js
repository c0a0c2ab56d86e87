// Talking to the server. Every URL is relative, so the page works under any prefix.
const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];

const TIMEOUT_MS = 5000;
// Not a cookie: a browser would send that to every other port of this host too.
const TOKEN = `outlast-token ${location.pathname}`;
const NAME = `outlast-name ${location.pathname}`;

// No request outlasts its timeout, so none holds one of the browser's few connections or arrives long after a click.
async function request(path, { signal, headers, token = localStorage.getItem(TOKEN), timeout = TIMEOUT_MS, ...options } = {}) {
  const response = await fetch(path, {
    ...options,
    headers: { ...headers, ...(isToken(token) && { Authorization: `Bearer ${token}` }) },
    signal: AbortSignal.any([AbortSignal.timeout(timeout), ...(signal ? [signal] : [])]),
  });
  if (response.ok || response.status === 304) return response;
  const { error, detail } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(detail ?? `The server answered ${response.status}.`), { status: response.status, code: error });
}

const isToken = (text) => /^[!-~]+$/.test(text ?? "");

// A token is stored only once the server has taken it, so a mistyped link signs nobody out.
async function signIn(token) {
  const refused = !isToken(token) || (await request("view/cards", { token }).then(() => false, (error) => error.status === 401));
  toast(refused ? "The server did not accept that token." : "", refused);
  if (!refused) localStorage.setItem(TOKEN, token);
  return !refused;
}
