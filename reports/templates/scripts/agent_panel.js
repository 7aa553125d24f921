// One agent's outcome, cause and camera images in the selected episode.
import { catalog, computeLagS, findFrame, isFailure } from "data";
import { appendAgentLabel, appendElement, getElement, setOptionalText } from "dom";
import { formatTime, quoteForShell } from "format";
import { appendOutcomeLabel } from "result_list";
import { drawWaypoints } from "waypoints";

const LAST_VIEW_COUNT = 3;

function describeResult(track) {
  const sentences = [`Drove ${track.pathM.toFixed(1)} m in ${formatTime(track.endS)} and ended ${track.distance.at(-1).toFixed(2)} m from the goal.`];
  const obstacle = catalog.obstacles[track.obstacle];
  const needsRule = isFailure(track) && track.episode.goal.length > 0 && !(obstacle && track.outcome === "collision");
  if (needsRule) sentences.push(catalog.outcomeRules[track.outcome]);
  if (obstacle) sentences.push(`Obstacle: ${obstacle.label}. ${obstacle.rule}`);
  if (isFailure(track) && "goalSeen" in track) sentences.push(`The ${track.route ? "last subgoal" : "goal"} was ${track.goalSeen ? "in view at least once" : "never in view"}.`);
  return sentences.join(" ");
}

function describeMissingViews(track) {
  if (track.frames.length) return "Only the last views are in this page.";
  return track.hasOmittedViews ? "The views were left out to limit the size of this page." : "The run stored no views of this result.";
}

// Shows `image` in `figure`, or `placeholder` instead if there is one.
function showImage(figure, { image, caption, notice = "", placeholder = "" }) {
  const element = figure.querySelector("img");
  element.hidden = Boolean(placeholder);
  if (!placeholder && element.getAttribute("src") !== image) element.src = image;
  setOptionalText(figure.querySelector(".placeholder"), placeholder);
  setOptionalText(figure.querySelector(".notice"), notice);
  figure.querySelector("figcaption").textContent = caption;
}

function showLastViews(container, track, onSeek) {
  for (const { view, timeS } of track.frames.slice(-LAST_VIEW_COUNT)) {
    const button = appendElement(container, "button", { type: "button", tabindex: -1, title: `Go to ${formatTime(timeS)}` });
    appendElement(button, "img", { src: view, alt: "One of the last views" });
    appendElement(button, "small", {}, formatTime(timeS));
    button.onclick = () => onSeek(timeS);
  }
}

// Appends the panel of `track` to `parent`, and returns a callback that shows it at a time.
export function appendAgentPanel(parent, track, robot, onSeek) {
  const panel = parent.appendChild(getElement("agent-panel").content.firstElementChild.cloneNode(true));
  const getPart = (name) => panel.querySelector(`.${name}`);
  const { agent, episode, frames } = track;
  panel.style.setProperty("--colour", agent.colour);
  appendAgentLabel(getPart("agent-heading"), { ...agent, name: agent.title });
  appendOutcomeLabel(appendElement(getPart("agent-heading"), "span", { class: "outcome" }), track);
  getPart("description").textContent = describeResult(track);
  setOptionalText(getPart("error"), track.error ?? "");

  getPart("view").hidden = !frames.length;
  getPart("goal").hidden = !track.goalImage;
  const hasPredictions = frames.some((frame) => frame.predicted);
  for (const name of ["predicted", "future", "future-note"]) getPart(name).hidden = !hasPredictions;
  getPart("last-views").hidden = !frames.length || !isFailure(track) || hasPredictions;
  showLastViews(getPart("last-views").firstElementChild, track, onSeek);
  getPart("animation").hidden = !track.animation;
  if (track.animation) getPart("animation").querySelector("img").src = track.animation;

  // A real robot's run has no scene to render, and --replay renders no stress episode.
  const canRender = episode.goal.length > 0 && !track.stress;
  getPart("hint").hidden = Boolean(track.replay);
  getPart("missing-views").textContent = describeMissingViews(track);
  getPart("render-command").hidden = !canRender;
  getPart("command").textContent = `python -m harness.report RUN --replay=${quoteForShell(episode.id)}`;

  return (timeS) => {
    const subgoalFrame = findFrame(track, timeS, "subgoal");
    if (subgoalFrame) showImage(getPart("goal"), { image: subgoalFrame.subgoal, caption: `Subgoal since ${formatTime(subgoalFrame.timeS)}` });
    else if (track.goalImage) showImage(getPart("goal"), { image: track.goalImage, caption: track.goalCaption });
    if (!frames.length) return;
    const frame = findFrame(track, timeS);
    const lagS = frame ? computeLagS(track, frame, timeS) : 0;
    showImage(getPart("view"), {
      image: frame?.view,
      caption: frame ? `View at ${formatTime(frame.timeS)}` : "View",
      notice: lagS ? `${formatTime(lagS)} behind the map` : timeS > track.endS + 0.05 ? `Ended at ${formatTime(track.endS)}` : "",
      placeholder: frame ? "" : `No view before ${formatTime(frames[0].timeS)}`,
    });
    drawWaypoints(getPart("overlay"), frame?.waypoints ?? [], robot);
    if (!hasPredictions) return;
    // The last frame has no decision, so the previous prediction remains, under its own time.
    const plan = findFrame(track, timeS, "predicted");
    const [timeText, placeholder] = plan ? [` at ${formatTime(plan.timeS)}`, ""] : ["", "No prediction yet"];
    showImage(getPart("predicted"), { image: plan?.predicted, caption: `Predicted${timeText}`, placeholder });
    showImage(getPart("future"), {
      image: plan?.future,
      caption: "True future, rendered at the planned pose",
      notice: plan?.future ? plan.futureNotice : "",
      placeholder: placeholder || (plan.future ? "" : plan.futureNotice),
    });
  };
}
