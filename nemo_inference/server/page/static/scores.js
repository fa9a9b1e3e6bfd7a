// Matches a reply's text with its tokens' scores. The tokens also spell the markers of a thought, which the text lacks.

export class Scores {
  #tokens = []; // whose text has not been shown
  #begun = []; // the first tokens of a character that takes several

  /** Takes a choice's `logprobs`, from a chat or a completion. */
  add(logprobs) {
    for (const token of logprobs.content?.map(fromChat) ?? fromCompletion(logprobs)) {
      if (token.text) this.#tokens.push(joined([...this.#begun.splice(0), token]));
      else if (!token.isHidden) this.#begun.push(token);
    }
  }

  /** Cuts `text` into tokens, each with a `text`, and perhaps a score. Unless it `goesOn`, a marker may be before it. */
  take(text, goesOn) {
    const spelled = this.#tokens.map((token) => token.text).join("");
    const start = goesOn && spelled.startsWith(text) ? 0 : spelled.lastIndexOf(text);
    this.#cut(start < 0 ? spelled.length : start);
    return start < 0 ? [{ text }] : this.#cut(text.length);
  }

  #cut(length) {
    const taken = [];
    while (length > 0) {
      const token = this.#tokens.shift();
      if (token.text.length > length) this.#tokens.unshift({ ...token, text: token.text.slice(length) });
      taken.push({ ...token, text: token.text.slice(0, length) });
      length -= token.text.length;
    }
    return taken;
  }
}

function fromChat({ token, logprob, bytes, top_logprobs }) {
  const top = top_logprobs.map((other) => [other.token, other.logprob]);
  return { text: token, logprob, top, isHidden: !bytes.length };
}

function fromCompletion({ tokens, token_logprobs, top_logprobs }) {
  return tokens.map((text, n) => ({ text, logprob: token_logprobs[n], top: Object.entries(top_logprobs[n]) }));
}

/** Their probability is the product of theirs, and the `others` are what could have come in place of the first. */
function joined(tokens) {
  const [first, { text }] = [tokens[0], tokens.at(-1)];
  const others = first.top.filter(([other, its]) => other !== first.text || its !== first.logprob);
  return { text, whole: text, logprob: tokens.reduce((sum, token) => sum + token.logprob, 0), others };
}
