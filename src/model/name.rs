//! What a tensor's name says of it.

const EMBEDDINGS: [&str; 6] =
    ["embed_tokens", "tok_embeddings", "embeddings", "wte", "wpe", "lm_head"];

/// A name without its wrappers.
pub(super) struct Name<'a> {
    parts: &'a [&'a str],
    /// The parts before `label`.
    path: &'a [&'a str],
    /// The part that says what the tensor is: the last that is neither `weight` nor a number.
    label: &'a str,
}

impl<'a> Name<'a> {
    pub fn new(parts: &'a [&'a str]) -> Self {
        let at = parts.iter().rposition(|part| *part != "weight" && !is_number(part));
        Self { parts, path: &parts[..at.unwrap_or(0)], label: at.map_or("", |at| parts[at]) }
    }

    /// Whether it is a module's `weight`, so that the label names the module.
    fn is_weight(&self) -> bool {
        self.parts.last() == Some(&"weight")
    }

    /// Whether any part has one of these words.
    pub fn has(&self, wanted: &str) -> bool {
        self.parts.iter().any(|part| has_word(part, wanted))
    }

    pub fn label_is(&self, wanted: &str) -> bool {
        wanted.split(' ').any(|it| it == self.label)
    }

    fn label_ends_in(&self, wanted: &str) -> bool {
        has_word(self.label.rsplit('_').next().unwrap_or_default(), wanted)
    }

    pub fn is_in_numbered_layer(&self) -> bool {
        self.parts.windows(2).any(|pair| {
            is_number(pair[1]) && has_word(pair[0], "h layer layers block blocks experts")
        })
    }

    pub fn is_in_hidden_layer(&self) -> bool {
        let is_sublayer = |part: &&str| has_word(part, "attention attn mlp ffn forward");
        self.is_in_numbered_layer() || self.path.last().is_some_and(is_sublayer)
    }

    pub fn hints_at_stack(&self) -> bool {
        self.label_is("input_linear output_linear")
            || (self.has("expert experts moe") && !self.has("shared"))
    }

    pub fn is_elementwise(&self) -> bool {
        if self.is_weight() {
            return self.label.to_lowercase().ends_with("norm") || self.label_ends_in("norm ln");
        }
        has_word(self.label, "bias biases")
            || self.label_ends_in("norm scale gain gamma")
            || (!self.path.is_empty() && self.label_is("A_log D time_decay time_faaaa r_k"))
    }

    pub fn is_embedding_or_head(&self) -> bool {
        self.parts.iter().any(|part| EMBEDDINGS.contains(part))
            || (matches!(self.parts, [.., "output", "weight"] | ["output"])
                && !self.is_in_hidden_layer())
    }

    pub fn hints_at_table(&self) -> bool {
        let is_table = self.label_ends_in("emb embed embeds embedding embeddings bias")
            || (self.label.starts_with("embed_") && !has_word(self.label, "proj projection"));
        is_table
            || matches!(self.parts, [.., "shared", "weight"] if !self.is_in_hidden_layer())
            || (!self.is_weight() && has_word(self.label, "pos position token tokens codebook"))
    }

    pub fn hints_at_depthwise(&self) -> bool {
        let is_later = self.parts.iter().any(|part| is_number(part) && *part != "0");
        is_later || self.is_in_hidden_layer() || self.has("dw dwconv depthwise")
    }

    /// Whether it seems to be the layer that takes the model's input, or gives its output.
    pub fn hints_at_end(&self) -> bool {
        let is_numbered = self.parts.iter().any(|part| is_number(part));
        let is_head = self.label_ends_in("head heads classifier logits unembed")
            || self.label_is("score qa_outputs lm_loss embed_out output_layer output_projection")
            || (self.label_is("decoder proj_out") && !is_numbered);
        // Numbers at the start come from a list that wraps the model.
        let mut path = self.path.iter().skip_while(|it| is_number(it));
        let is_outside = !self.is_in_hidden_layer() && !path.any(|it| is_number(it));
        is_outside && (is_head || self.parts.iter().any(|part| part.starts_with("patch_embed")))
    }
}

/// Whether these parts, which follow an expert key, pick out one expert.
pub(super) fn is_one_expert(parts: &[&str]) -> bool {
    let is_index = |part: &&str| is_number(part.rsplit('_').next().unwrap_or_default());
    parts.first().is_some_and(|part| is_number(part)) || parts.iter().rev().skip(1).any(is_index)
}

fn is_number(part: &str) -> bool {
    part.parse::<u64>().is_ok()
}

/// Words end at underscores and digits. `wanted` is a list with spaces between.
fn has_word(part: &str, wanted: &str) -> bool {
    let mut words = part.split(|it: char| it == '_' || it.is_ascii_digit());
    words.any(|word| wanted.split(' ').any(|it| it.eq_ignore_ascii_case(word)))
}
