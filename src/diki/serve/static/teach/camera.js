// Taking pictures with the camera. It stands above the view, which stays in sight and in use.

import { button, byId, count, h } from "../dom.js";
import { chooseFiles, loose } from "../files.js";

const REASONS = {
  NotAllowedError:
    "The browser may not use the camera. Allow it beside the address, and try again.",
  NotFoundError: "There is no camera.",
  NotReadableError: "Another program is using the camera.",
};

export const closeCamera = () => byId("camera").firstChild?.close();

/** `take` gets each picture as a drop would give it. */
export async function useCamera(title, take) {
  closeCamera();
  // Over plain HTTP a browser offers no live view, but a phone still opens its own camera.
  if (!navigator.mediaDevices) return chooseFiles(take, { capture: "environment" });
  const video = h("video", { autoplay: true, playsInline: true, muted: true });
  const status = h("span.note", { role: "status" }, "Starting the camera…");
  let taken = 0;

  function shoot() {
    if (!video.videoWidth) return;
    const canvas = h("canvas", { width: video.videoWidth, height: video.videoHeight });
    canvas.getContext("2d").drawImage(video, 0, 0);
    const name = `camera ${new Date().toISOString().replaceAll(":", ".")}.jpg`;
    canvas.toBlob((blob) => take([loose(new File([blob], name))]), "image/jpeg", 0.92);
    taken += 1;
    status.textContent = `${count(taken, "picture")} taken`;
  }

  video.onplaying = () => (status.textContent = "Move or turn the thing between pictures.");
  const wish = { video: { facingMode: "environment", width: { ideal: 1280 } } };
  const starting = navigator.mediaDevices.getUserMedia(wish).then(
    (stream) => (video.srcObject = stream),
    (error) => {
      video.hidden = shutter.hidden = true;
      status.textContent = REASONS[error.name] ?? `The camera does not start (${error.message}).`;
    },
  );
  const shutter = h(
    "button.primary",
    { autofocus: true, onclick: shoot, "data-repeats": true },
    "Take a picture",
  );
  const controls = h(".row", shutter, button("", "Close", closeCamera));
  const panel = h("dialog.camera", { "aria-label": title });
  panel.append(video, h(".stack", h("h2", title), controls, status));
  byId("camera").replaceChildren(panel);
  panel.show();
  panel.scrollIntoView({ block: "nearest" });
  await new Promise((resolve) => (panel.onclose = resolve));
  panel.remove();
  (await starting)?.getTracks().forEach((track) => track.stop());
}
