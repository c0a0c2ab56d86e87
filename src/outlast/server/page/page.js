// Every URL is relative, so the page works under any prefix. All HTML comes from the server's escaping templates.
const $ = (selector) => document.querySelector(selector);
const sources = new WeakMap();
// Not a cookie: a browser would send that to every other port of this host too.
const tokenKey = `outlast-token ${location.pathname}`;
let watching = new AbortController();
let toastTimer;

async function request(path, options = {}) {
  const token = localStorage.getItem(tokenKey);
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(detail ?? response.statusText), { status: response.status });
}

function toast(text, failed = false) {
  Object.assign($("#toast"), { textContent: text, className: failed ? "failed" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").textContent = ""), failed ? 10000 : 3000);
}

const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

function showTime(time) {
  const date = new Date(time.dateTime);
  const seconds = (Date.now() - date) / 1000;
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([size]) => seconds >= size) ?? [];
  time.title = calendar.format(date);
  if (time.matches(".ago")) time.textContent = unit ? relative.format(-Math.floor(seconds / size), unit) : "just now";
  else time.textContent = unit === "day" ? time.title : clock.format(date);
}

function elements(html) {
  const { content } = Object.assign(document.createElement("template"), { innerHTML: html });
  for (const element of content.children) sources.set(element, element.outerHTML);
  content.querySelectorAll("time").forEach(showTime);
  return [...content.children];
}

// Unchanged elements stay where they are, so that they keep the focus and what was typed.
function patch(parent, html) {
  const old = new Map([...parent.children].map((element) => [sources.get(element), element]));
  const wanted = elements(html).map((fresh) => {
    const kept = old.get(sources.get(fresh));
    old.delete(sources.get(fresh));
    return kept ?? fresh;
  });
  const focused = parent.contains(document.activeElement) && document.activeElement;
  for (const element of [...parent.children]) if (!wanted.includes(element)) element.remove();
  wanted.forEach((element, at) => parent.children[at] === element || parent.insertBefore(element, parent.children[at]));
  if (focused && !focused.isConnected) $("main").focus({ preventScroll: true });
}

function apply(update, first) {
  const page = document.documentElement;
  const following = !first && scrollY > 0 && page.scrollHeight - scrollY - innerHeight < 80;
  if (update.error) throw new Error(update.error);
  if (update.view) {
    patch($("#view"), update.view);
    document.title = `${$("#view [data-title]").dataset.title} · Outlast`;
  }
  if (!("entries" in update)) return;
  if (first) patch($("#timeline"), update.entries);
  else $("#timeline").append(...elements(update.entries));
  $("#story").hidden = false;
  $("#draft").hidden = !update.draft;
  $("#draft .body").textContent = update.draft ?? "";
  if (following) scrollTo(0, page.scrollHeight);
}

async function* updates(path, signal) {
  const reader = (await request(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

const route = () => (/^#\/(sessions(\/[\w@%-][\w.@%-]*|\?.*)?)?$/.test(location.hash) ? location.hash.slice(1) : "/");

function showLink(state, text = state) {
  Object.assign($("#link"), { className: state, textContent: text, title: text });
}

function showSignIn(shown) {
  $("#sign-in").hidden = !shown;
  $("main").hidden = $(".bar nav").hidden = shown;
  $("#sign-out").hidden = shown || !localStorage.getItem(tokenKey);
  if (shown) $("#sign-in input").focus();
}

async function watch() {
  watching.abort();
  const { signal } = (watching = new AbortController());
  while (!signal.aborted) {
    try {
      let first = true;
      for await (const update of updates(`view${route()}`, signal)) {
        if (signal.aborted) return;
        if (update.final) return showLink("");
        apply(update, first);
        if (first) showSignIn(false), showLink("live", "Live");
        first = false;
      }
      showLink("lost", "Reconnecting");
    } catch (error) {
      if (signal.aborted) return;
      if (error.status >= 400 && error.status < 500) return refused(error);
      showLink("lost", error instanceof TypeError ? "Reconnecting" : error.message);
    }
    await new Promise((resume) => setTimeout(resume, 1000));
  }
}

function refused(error) {
  showLink("");
  showSignIn(error.status === 401);
  if (error.status === 401 && localStorage.getItem(tokenKey)) toast("The server did not accept that token.", true);
  if (error.status === 401) localStorage.removeItem(tokenKey);
  $("#story").hidden = true;
  $("#view").replaceChildren(Object.assign(document.createElement("p"), { className: "empty", textContent: error.message }));
}

function navigate() {
  if (location.hash.startsWith("#token=")) {
    localStorage.setItem(tokenKey, decodeURIComponent(location.hash.slice("#token=".length)));
    history.replaceState(null, "", `${location.pathname}#/`);
  }
  const [attention, sessions] = document.querySelectorAll(".bar nav a");
  attention.ariaCurrent = route() === "/" ? "page" : null;
  sessions.ariaCurrent = route() === "/" ? null : "page";
  $("main").className = route().startsWith("/sessions/") ? "session" : "";
  $("#view").replaceChildren();
  $("#timeline").replaceChildren();
  $("#story").hidden = true;
  $("main").focus({ preventScroll: true });
  watch();
}

async function act(button) {
  const { post, happened, field, done, confirm: question } = button.dataset;
  if (question && !confirm(question)) return;
  const typed = field && button.parentElement.querySelector("input").value;
  const body = { ...(happened && { happened: happened === "true" }), ...(typed && { [field]: typed }) };
  await request(post, { method: "POST", body: JSON.stringify(body) });
  toast(done);
  watch();
}

const entries = async (path) => (await (await request(`view/${path}`)).json()).entries;

async function press(button) {
  if (button.id === "latest") scrollTo(0, document.documentElement.scrollHeight);
  else if (button.id === "sign-out") localStorage.removeItem(tokenKey), location.reload();
  else if (button.dataset.post) await act(button);
  else if (button.dataset.earlier) {
    const after = button.parentElement.nextElementSibling;
    // After a burst, the start of these is already on the page.
    const shown = Number(button.parentElement.previousElementSibling?.dataset.seq ?? 0);
    const earlier = elements(await entries(button.dataset.earlier));
    const overlap = earlier.some((entry) => Number(entry.dataset.seq) <= shown);
    button.parentElement.replaceWith(...earlier.filter((entry) => !overlap || Number(entry.dataset.seq) > shown));
    after.tabIndex = -1;
    after.focus();
  }
}

const report = (error) => toast(error.message, true);

addEventListener("click", ({ target, detail }) => {
  // The second click of a double click would land on whatever card has moved up.
  if (target.closest("button") && detail < 2) press(target.closest("button")).catch(report);
});
addEventListener("toggle", ({ target }) => {
  if (target.open) entries(target.dataset.child).then((html) => patch(target.querySelector("ol"), html), report);
}, true);
addEventListener("submit", (event) => {
  event.preventDefault();
  const value = event.target.querySelector("input").value.trim();
  if (event.target.matches("#find")) location.hash = `#/sessions/${encodeURIComponent(value)}`;
  else localStorage.setItem(tokenKey, value), event.target.reset(), navigate();
});
addEventListener("hashchange", navigate);
// A browser opens few connections to one server, so a timeline in a hidden tab gives its own up.
addEventListener("visibilitychange", () => route() !== "/" && (document.hidden ? watching.abort() : watch()));
setInterval(() => document.querySelectorAll("time.ago").forEach(showTime), 20000);
navigate();
