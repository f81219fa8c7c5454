//! The update rules. Each declares, in a file of its own, its state, its numbers and its operations.
//! The rest of the engine loops over what is declared, and knows no rule's buffers by name.

mod adamw;
mod declaration;
mod hyperball;
mod muon;
mod normuon;

pub(crate) use declaration::*;

use crate::{Options, Route};

pub(crate) static ALL: [&Rule; 3] = [&muon::RULE, &hyperball::RULE, &adamw::RULE];
static STAGES: [&Stage; 3] = [&normuon::ROWS, &normuon::LONG, &hyperball::STAGE];

/// The rule that steps a tensor, and its stages in order.
pub(crate) fn of(route: &Route, options: &Options) -> (&'static Rule, Vec<&'static Stage>) {
    let stages = normuon::of(options).into_iter();
    match route {
        Route::AdamW => (&adamw::RULE, Vec::new()),
        _ if options.hyperball => (&hyperball::RULE, stages.chain([&hyperball::STAGE]).collect()),
        _ => (&muon::RULE, stages.collect()),
    }
}

/// Of every state buffer that a tensor can have, each once.
pub(crate) fn buffer_names() -> Vec<&'static str> {
    let (mut names, staged) = (vec![MASTER.name], STAGES.iter().flat_map(|stage| &stage.state));
    for buffer in ALL.iter().flat_map(|rule| rule.state).chain(staged) {
        names.extend((!names.contains(&buffer.name)).then_some(buffer.name));
    }
    names
}

/// Of the state buffer with this name. The weight has a value for each element too.
pub(crate) fn extent_of(name: &str) -> Extent {
    let mut staged = STAGES.iter().flat_map(|stage| &stage.state);
    staged.find(|buffer| buffer.name == name).map_or(Extent::Element, |buffer| buffer.extent)
}
