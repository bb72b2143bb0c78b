// Taking pictures with the camera.

import { count, h } from "../dom.js";
import { chooseFiles } from "../files.js";
import { openDialog } from "./dialogs.js";

const REASONS = {
  NotAllowedError:
    "The browser may not use the camera. Allow it beside the address, and try again.",
  NotFoundError: "There is no camera.",
  NotReadableError: "Another program is using the camera.",
};

/** `take` gets each picture as a drop would give it. */
export async function useCamera(title, take) {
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
    canvas.toBlob(
      (blob) => take([{ file: new File([blob], name), folder: null }]),
      "image/jpeg",
      0.92,
    );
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
  const shutter = h("button.primary", { autofocus: true, onclick: shoot }, "Take a picture");
  await openDialog(title, () => [video, h(".row", shutter, status)], ".wide");
  (await starting)?.getTracks().forEach((track) => track.stop());
}
