//! The update rules. Each declares, in a file of its own, its state, its numbers and its operations.
//! The rest of the engine loops over what is declared, and knows no rule's buffers by name.

mod adamw;
mod declaration;
mod muon;

pub(crate) use declaration::{Direction, Extent, MASTER, Orthogonalized, Phase, Rule, StateBuffer};

use crate::Route;

pub(crate) static ALL: [&Rule; 2] = [&muon::RULE, &adamw::RULE];

/// The rule that steps a tensor.
pub(crate) fn of(route: &Route) -> &'static Rule {
    if *route == Route::AdamW { &adamw::RULE } else { &muon::RULE }
}

/// Of every state buffer that a tensor can have, each once.
pub(crate) fn buffer_names() -> Vec<&'static str> {
    let mut names = vec![MASTER.name];
    for buffer in ALL.iter().flat_map(|rule| rule.state) {
        names.extend((!names.contains(&buffer.name)).then_some(buffer.name));
    }
    names
}
