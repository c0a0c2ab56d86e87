// Denying several cards at once. Each gets the look at the server that its own Deny button would take.
const selectedCards = () => $$(".card:has(.select :checked)");

function showSelection() {
  const count = selectedCards().length;
  $("#deny-selected").textContent = `Deny ${count} selected`;
  changeNotice($("#notices"), () => ($("#selection").hidden = !count));
}

function selectAll(checked) {
  for (const box of $$(".select input")) box.checked = checked;
  showSelection();
}

async function denySelected() {
  const buttons = selectedCards().map((card) => $("[data-key=deny] button", card));
  const itemFor = (button) => {
    const item = document.createElement("li");
    item.append(...inOrder(button.closest(".card").dataset.name));
    return item;
  };
  $("#denial ul").replaceChildren(...buttons.map(itemFor));
  $("#denial input").value = "";
  $("#denial .danger").textContent = `Deny ${buttons.length}`;
  disarm($("#denial .danger"));
  const agreed = await ask($("#denial"));
  $("#denial ul").replaceChildren();
  if (agreed) await whileBusy($("#deny-selected"), denyEach(buttons, $("#denial input").value.trim()));
}

async function denyEach(buttons, reason) {
  const body = JSON.stringify({ reason: reason || undefined, by: signature() || undefined });
  let denied = 0, rest = "The rest had been settled or had changed. Their cards say how.";
  toast("");
  try {
    for (const button of buttons) {
      if (button.isConnected) await refreshCard(button.closest(".card"));
      if (!button.isConnected) continue;
      await send(button, body).then(() => denied++, (error) => (error.status === 409 ? null : Promise.reject(error)));
    }
  } catch (error) {
    rest = `${isOutage(error) ? "The server did not answer." : error.message} The cards will show which are still open.`;
  }
  toast(denied === buttons.length ? `Denied ${denied}.` : `Denied ${denied} of ${buttons.length}. ${rest}`, denied < buttons.length);
  await refresh().catch(() => {});
}

addEventListener("change", ({ target }) => target.closest(".select") && showSelection());
$("#select-all").addEventListener("click", () => selectAll(true));
$("#select-none").addEventListener("click", () => selectAll(false));
$("#deny-selected").addEventListener("click", ({ target }) => target.ariaBusy || denySelected());
