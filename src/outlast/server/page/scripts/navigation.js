// The address says what is shown. The page asks for that view about once a second, and merges in what has changed.
const POLL_MS = 1000, HIDDEN_POLL_MS = 10000;
const ROUTE = /^#(\/(?:effects|schedules|sessions(?:\/\w[\w.@-]*)?)?)(?:\?(.*))?$/;
let view = {};
let polling = new AbortController();
let pollTimer, searchTimer, placeTimer;

function address() {
  const [, path, query] = ROUTE.exec(location.hash.replaceAll("%40", "@") || "#/") ?? [];
  return { path, query: new URLSearchParams(query) };
}

const beyondView = () => $("#timeline").parentElement.getBoundingClientRect().bottom - innerHeight;
const scrollToEnd = () => scrollBy(0, beyondView());

// A timeline scrolls by itself only while the reader is at its end, and never if that would move a card.
function followsEnd() {
  if (!$("#timeline") || view.arrive || $("[data-key=later]") || address().query.has("q")) return false;
  const movesCards = getComputedStyle($("aside")).position !== "sticky" && $("aside").getBoundingClientRect().bottom > 0;
  return beyondView() < 60 && !(movesCards && $(".card"));
}

async function refresh() {
  polling.abort();
  const { signal } = (polling = new AbortController());
  const { path, query } = address();
  try {
    if (!path) throw Object.assign(new Error("There is no view at this address."), { status: 404 });
    // Unless it follows its end, a timeline's first row stays its first.
    if (view.start !== undefined && !followsEnd() && !query.has("start") && !query.has("at")) query.set("start", view.start);
    const response = await request(`view${path}?${query}`, { signal, headers: view.tag && { "If-None-Match": view.tag } });
    if (response.status !== 304) {
      const fresh = await response.json();
      const following = followsEnd();
      display(fresh, response.headers.get("ETag"));
      if (following && beyondView() > 0) scrollToEnd();
    }
    await refreshCards(unlistedCardsToCheck(), signal);
    restoreDrafts();
    showConnection();
  } catch (error) {
    if (!signal.aborted) showFailure(error);
    throw error;
  } finally {
    if (!signal.aborted && $("#sign-in").hidden) pollSoon();
  }
}

function pollSoon() {
  clearTimeout(pollTimer);
  pollTimer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
}

// An action that is looking at the server is not interrupted.
const poll = () => ($$("form").some((form) => form.busy) && !$("dialog[open]") ? pollSoon() : refresh().catch(() => {}));

function display({ view: html, title, you, start }, tag) {
  const { arrive } = view;
  if (arrive && !arrive.keepsLists) $$("[data-list]").forEach(discard);
  // A page that got shorter would scroll, and so move its cards.
  $("main").style.minHeight = arrive || !$(".card") ? "" : `${$("main").offsetHeight}px`;
  view = { tag, you, start };
  showSignIn(false);
  mergeChildren($("main"), parse(html));
  for (const input of $$("[type=search]")) if (input !== document.activeElement) input.value = input.defaultValue;
  // One that is half filled in has no value yet, and is left for its owner to finish.
  for (const input of $$("[data-instant]")) if (input !== document.activeElement && !input.validity.badInput) showInstant(input);
  document.title = `${title} · Outlast`;
  announceArrivals();
  showSelection();
  restoreDrafts();
  arrive?.();
}

function showConnection(problem = "") {
  Object.assign($("#link"), { className: problem ? "lost" : "live", textContent: problem ? "Offline" : "Live" });
  showNotice($("#outage"), problem && `${problem} What you see may be out of date.`);
}

function showFailure(error) {
  if (error.status === 401) return showSignIn(true);
  if (!error.status || error.status >= 500) return showConnection(isOutage(error) ? "The server does not answer." : error.message);
  showSignIn(false);
  showConnection();
  view.tag = undefined;
  $("main").replaceChildren(Object.assign(document.createElement("p"), { className: "empty", textContent: error.message }));
  showSelection();
}

function showSignIn(shown) {
  const appears = shown && $("#sign-in").hidden;
  $("#sign-in").hidden = !shown;
  $(".bar nav").hidden = $("#link").hidden = $("#you").hidden = shown;
  $("#sign-out").hidden = shown || !localStorage.getItem(TOKEN);
  Object.assign($("#you"), { textContent: view.you ?? (localStorage.getItem(NAME) || "Your name"), disabled: Boolean(view.you) });
  if (!appears) return;
  view = {};
  document.title = "Outlast";
  $$("main, #viewer div").forEach((each) => each.replaceChildren());
  $$("dialog").forEach((dialog) => dialog.close());
  $$("#notices > *").forEach((notice) => (notice.hidden = true));
  // Whoever signs in next may be someone else.
  localStorage.removeItem(NAME);
  forgetDrafts();
  $("#sign-in").reset();
  $("#sign-in input").focus();
}

// Where to scroll once a view has arrived.
const toTop = () => scrollTo(0, 0);
const toTarget = () => ($(".target") ? $(".target").scrollIntoView({ block: "center" }) : toTop());

function load(arrive, start) {
  view = { arrive, start, you: view.you };
  arrivals.clear();
  announceArrivals();
  showSelection();
  const { path } = address();
  for (const link of $$(".bar nav a")) link.ariaCurrent = link.hash.slice(1) === `/${path?.split("/")[1]}` ? "page" : null;
  whileBusy($("main"), refresh()).catch(() => {});
}

async function navigate() {
  clearTimeout(searchTimer);
  clearTimeout(placeTimer);
  if (location.hash.startsWith("#token=")) {
    const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
    history.replaceState(null, "", "#/");
    await signIn(token.trim());
  }
  const place = history.state;
  $("main").replaceChildren();
  $("main").focus({ preventScroll: true });
  load(place ? () => scrollTo(0, place.top) : toTarget, place?.start);
}

function replaceAddress(hash, arrive) {
  history.replaceState(null, "", hash);
  load(arrive);
}

function rememberPlace() {
  if (!view.arrive) history.replaceState({ top: scrollY, start: view.start }, "");
}

function search() {
  const { path, query } = address();
  for (const name of ["after", "start", "count", "at"]) query.delete(name);
  for (const input of $$("[role=search] input")) {
    const value = input.matches("[data-instant]") ? instantOf(input) : input.value;
    value ? query.set(input.name, value) : query.delete(input.name);
  }
  replaceAddress(`#${path}${query.size ? `?${query}` : ""}`, toTop);
}

// The rows that are added above the reader must not push away the one that is being read.
function keepingInView(element) {
  const top = element?.getBoundingClientRect().top;
  return Object.assign(() => element?.isConnected && scrollBy(0, element.getBoundingClientRect().top - top), { keepsLists: true });
}

addEventListener("click", async (event) => {
  const link = event.target.closest("a[href^='#']");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    rememberPlace();
    const { stay, edge } = link.dataset;
    if (stay === undefined && !edge && link.hash !== (location.hash || "#/")) return;
    event.preventDefault();
    const inView = $$("#timeline > li").find((row) => row.getBoundingClientRect().bottom > 100);
    if (stay !== undefined) replaceAddress(link.hash, keepingInView(inView));
    else replaceAddress(link.hash, edge === "end" ? scrollToEnd : edge ? () => $("#timeline").scrollIntoView() : toTarget);
  } else if (event.target.id === "fresh") load(toTop);
  else if (event.target.id === "sign-out") localStorage.removeItem(TOKEN), signedOut();
  else if (event.target.id === "you") {
    $("#naming input").value = localStorage.getItem(NAME) ?? "";
    if (await ask($("#naming"))) localStorage.setItem(NAME, $("#naming input").value.trim()), showSignIn(false);
  }
});

function signedOut() {
  polling.abort();
  clearTimeout(pollTimer);
  toast("");
  showSignIn(true);
}

addEventListener("submit", async ({ target: form }) => {
  if (form.matches("[role=search]")) clearTimeout(searchTimer), search();
  if (form.id !== "sign-in") return;
  const { token, person } = form.elements;
  if (await whileBusy($("button", form), signIn(token.value.trim()))) localStorage.setItem(NAME, person.value.trim());
  token.value = "";
  navigate();
});
addEventListener("input", ({ target }) => {
  if (!target.closest("[role=search]")) return;
  clearTimeout(searchTimer);
  searchTimer = setTimeout(search, 250);
});
addEventListener("scroll", () => (clearTimeout(placeTimer), (placeTimer = setTimeout(rememberPlace, 200))));
addEventListener("storage", ({ key, newValue }) => {
  if (key === TOKEN) newValue ? poll() : signedOut();
  else if (key === NAME && $("#sign-in").hidden) showSignIn(false);
});
addEventListener("hashchange", navigate);
addEventListener("visibilitychange", () => document.hidden || !$("#sign-in").hidden || poll());
history.scrollRestoration = "manual";
navigate();
