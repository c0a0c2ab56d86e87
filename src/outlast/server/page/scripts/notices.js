// What floats above the page, and what shows that the page is waiting.

// A notice takes the taps on it. One that is on its way as the notice goes must not reach a button beneath.
function changeNotice(notice, change) {
  const before = notice.getBoundingClientRect();
  change();
  const after = notice.getBoundingClientRect();
  if (after.width >= before.width && after.height >= before.height) return;
  for (const button of $$("[data-path]")) {
    const { top, bottom, left, right } = button.getBoundingClientRect();
    if (top < before.bottom && bottom > before.top && left < before.right && right > before.left) disarm(button);
  }
}

const showNotice = (notice, text) => changeNotice($("#notices"), () => Object.assign(notice, { hidden: !text, textContent: text }));

let toastTimer;

function toast(text, failed = false) {
  changeNotice($("#toast"), () => $("#toast").replaceChildren(...(text ? inOrder(text) : [])));
  $("#toast").className = failed ? "failed" : "";
  clearTimeout(toastTimer);
  if (text) toastTimer = setTimeout(toast, failed ? 15000 : 8000, "");
}

$("#toast").addEventListener("click", () => toast(""));

async function whileBusy(element, work) {
  element.ariaBusy = "true";
  element.work = work;
  try {
    return await work;
  } finally {
    if (element.work === work) element.ariaBusy = null;
  }
}
