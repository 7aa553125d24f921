// Text formatting for the episode browser.
export const formatCount = (count) => count.toLocaleString("en");
export const formatTime = (timeS) => `${timeS.toFixed(1)} s`;
export const formatOutcome = (outcome) => outcome.replaceAll("_", " ");
export const quoteForShell = (text) => (/^[\w./@:]+[\w./@:-]*$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
