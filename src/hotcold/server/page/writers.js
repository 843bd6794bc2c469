// Finds unfinished replies that no tab is writing. A closing tab says so; a crashing one cannot.
//
// Tabs are asked, because a hidden tab answers messages at once but may run a timer only once a
// minute. The verdict is never stored, so a tab that was merely paused loses nothing.
const ASK_EVERY_MS = 1000;
const MOST_UNANSWERED = 5;

const channel = new BroadcastChannel("hotcold.writers");
const unanswered = new Map(); // by the id of an exchange

export const isAbandoned = (id) => unanswered.get(id) > MOST_UNANSWERED;

// `own` returns the id of the exchange that this tab writes, and `unfinished` those it shows.
export function watchWriters({ own, unfinished, changed }) {
  function record(id, count) {
    const before = isAbandoned(id);
    unanswered.set(id, count);
    if (isAbandoned(id) !== before) changed();
  }

  channel.onmessage = ({ data }) => {
    if (data.writing) record(data.writing, 0);
    else if (data.wanted === own()) channel.postMessage({ writing: data.wanted });
  };
  setInterval(() => {
    for (const id of unfinished().filter((id) => id !== own())) {
      record(id, (unanswered.get(id) ?? 0) + 1);
      channel.postMessage({ wanted: id });
    }
  }, ASK_EVERY_MS);
}
