//! Parameters that share options.

use crate::{Options, Parameter, Routing};

/// Parameters that share options.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Group {
    /// Their options.
    pub options: Options,
    /// The rules for those that have no route of their own.
    pub routing: Routing,
    /// The parameters. A step takes gradients in this order, group after group.
    pub parameters: Vec<Parameter>,
}

impl Group {
    /// A group with the built-in routing.
    pub fn new(options: Options, parameters: Vec<Parameter>) -> Self {
        Self { options, routing: Routing::default(), parameters }
    }
}
