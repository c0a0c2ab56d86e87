// What the buttons do. Each looks at the server again first, and sends nothing if its meaning has changed.
const draftKey = (input) => `outlast-draft ${location.pathname} ${input.closest(".card, .panel").dataset.key} ${input.name}`;
const DRAFTS = "main :is(.card, .panel) [name]";

addEventListener("input", ({ target }) => target.matches(DRAFTS) && sessionStorage.setItem(draftKey(target), target.value));

function forgetDrafts(owner = "") {
  const start = `outlast-draft ${location.pathname} ${owner}`;
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(start)) sessionStorage.removeItem(key);
}

function restoreDrafts() {
  for (const input of $$(DRAFTS)) {
    const draft = sessionStorage.getItem(draftKey(input));
    if (draft === null || input.value === draft) continue;
    input.value = draft;
    if (input.closest("details")) input.closest("details").open = true;
  }
}

// A server that identifies its callers records the name itself.
const signature = () => !view.you && localStorage.getItem(NAME);

// The server refuses these too. Here the person learns what to do about it.
function checkApprover({ dataset: { notBy } }) {
  const name = view.you || signature();
  const plain = (text) => text.trim().toLowerCase();
  if (notBy && !name) throw new Error("This call needs several approvers, each by name. Give yours with “Your name”, at the top.");
  if (notBy && JSON.parse(notBy).map(plain).includes(plain(name))) throw new Error(`${name} has approved already. Someone else must approve too.`);
}

function bodyOf(button) {
  const { body, signed } = button.dataset;
  const by = signed !== undefined && signature();
  return `{${[...(body ? [body.slice(1, -1)] : []), ...membersOf(button.form), ...(by ? [`"by": ${JSON.stringify(by)}`] : [])]}}`;
}

function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((answer) => dialog.addEventListener("close", () => answer(dialog.returnValue === "yes"), { once: true }));
}

function warningFor(button) {
  const edit = button.form.matches(".unedited") && $(".edit", button.closest(".card"));
  if (!edit || !isEdited(edit)) return button.dataset.confirm;
  return `You edited the arguments, but this ignores your edit and runs ${button.closest(".card").dataset.name}.`;
}

function confirmed(button, warning) {
  $("#confirm p").replaceChildren(...inOrder(warning));
  $("#confirm .danger").textContent = button.textContent;
  disarm($("#confirm .danger"));
  return ask($("#confirm"));
}

function whyNot(card) {
  const outcome = card && $(".outcome b", card);
  return outcome ? `${card.dataset.name} was already settled. ${outcome.textContent}.` : "Things have changed since you looked. Look again.";
}

// Polling pauses during an action, so this must itself say whether the server answers.
async function refreshCard(card) {
  polling.abort();
  try {
    await refreshCards([card]);
  } catch (error) {
    if (isOutage(error)) showFailure(error);
    throw error;
  } finally {
    pollSoon();
  }
}

async function send({ dataset: { path, method } }, body) {
  const headers = { "Content-Type": "application/json" };
  return (await request(path, { method, headers, body, timeout: 2 * TIMEOUT_MS })).json();
}

async function act(button) {
  const card = button.closest(".card");
  const warning = warningFor(button);
  const look = () => (card ? refreshCard(card) : refresh());
  let body, edit;
  try {
    checkApprover(button);
    body = bodyOf(button);
    edit = button.closest(".edit") && jsonOf($("[data-member]", button.form));
    if (warning && !(await confirmed(button, warning))) return;
    toast("");
    await whileBusy(button, look());
    if (!button.isConnected) throw new Error(whyNot(card));
  } catch (error) {
    return toast(`Nothing was sent. ${isOutage(error) ? "The server does not answer." : error.message}`, true);
  }
  try {
    const answer = await whileBusy(button, send(button, body));
    if (answer.cancelled === false) toast("Nothing was cancelled: the turn had already ended.", true);
    else toast(`${button.dataset.done}${edit ? ` ${edit}` : ""}.`);
    $$("[data-path]", card ?? button.form).forEach((each) => disarm(each, 2000));
    await look().catch(() => {});
  } catch (error) {
    if (isOutage(error)) showFailure(error);
    await look().catch(() => {});
    if (isOutage(error)) toast(`The server did not answer, so “${button.textContent}” may or may not be recorded. The page will show which.`, true);
    else toast(error.code === "NotPending" ? `Yours was not recorded. ${whyNot(card)}` : error.message, true);
  }
}

const isOutage = (error) => error instanceof TypeError || error.name === "TimeoutError" || [502, 504].includes(error.status);

addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  if (form.method !== "dialog" || button?.ariaDisabled) event.preventDefault();
  else disarmAll();
  const scope = form.closest(".card") ?? form;
  if (!button?.dataset.path || button.ariaDisabled || scope.busy) return;
  scope.busy = true;
  await act(button).finally(() => (scope.busy = false));
});

// An attachment is fetched with the token. An image is shown only as an image, and a PDF is only saved.
async function show({ show: path, name, prose }) {
  const blob = await (await request(`view/${path}`, { timeout: 60000 })).blob();
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const url = URL.createObjectURL(blob);
  setTimeout(() => URL.revokeObjectURL(url), 60000);
  if (blob.type === "application/pdf") return make("a", { href: url, download: name.replace(/(\.pdf)?$/i, ".pdf") }).click();
  const isImage = blob.type.startsWith("image/");
  const content = isImage ? make("img", { src: url, alt: name }) : make("pre", { className: prose === undefined ? "" : "prose" });
  if (!isImage) (prose === undefined ? inOrder(await blob.text()) : [await blob.text()]).forEach((part) => content.append(part));
  // The address would outlive the picture, and opening it in a tab would let the browser guess at its type.
  content.onload = content.onerror = () => URL.revokeObjectURL(url);
  $("#viewer b").textContent = name;
  $("#viewer div").replaceChildren(content);
  $("#viewer").showModal();
}

addEventListener("click", ({ target }) => {
  const button = target.closest("[data-show]");
  if (button) whileBusy(button, show(button.dataset)).catch((error) => toast(error.message, true));
});
