//! What every operation can do, and how a list of items does it.

use bytemuck::bytes_of;

use super::*;
use crate::Error;

pub(crate) trait Operation: Clone {
    /// For a kernel, also the stem of its files.
    const NAME: &'static str;

    /// Of the structs that its kernel is passed. Empty if it has no kernel of its own.
    fn layouts() -> Vec<StructLayout> {
        Vec::new()
    }

    fn is_empty(&self) -> bool {
        false
    }

    fn accesses(&self, all: &mut Accesses);

    /// Does on the CPU what the kernel does, with the same bits.
    fn run(&self, _host: &dyn Host) -> Result<()> {
        Err(Error::Plan(format!("{} is not a kernel", Self::NAME)))
    }

    /// `None` if it has no kernel of its own.
    fn launch(&self, _tables: &mut Tables, _ops: Range<usize>) -> Option<Launch> {
        None
    }

    /// For each item, the state that it uses. Empty if it uses none.
    fn state(&self) -> Vec<StateUse<'_>> {
        Vec::new()
    }

    /// The same on parts of some items, each given by the item's index and its narrower span.
    fn select(&self, _parts: Vec<(usize, Span)>) -> Self {
        self.clone()
    }
}

/// What offload must know of an item, to bring its state to the device a part at a time.
pub(crate) struct StateUse<'a> {
    pub span: &'a Span,
    pub roles: Vec<Role>,
    /// If it also works on rows with gaps between them, their length. Cuts must fall between them.
    pub row_len: Option<usize>,
}

/// One run of elements for an elementwise kernel. A list of them is an [`Operation`], and one launch.
pub(crate) trait Item: Clone + 'static {
    const KERNEL: &'static str;
    /// The item as the kernel reads it.
    type Arguments: CudaType;

    fn len(&self) -> usize;

    fn arguments(&self, extent: BlockRange) -> Self::Arguments;

    /// The kernel's second parameter, if it has one.
    fn second_parameter(_at: &Addresses) -> Option<u64> {
        None
    }

    fn accesses(&self, all: &mut Accesses);

    fn run(&self, host: &dyn Host) -> Result<()>;

    fn state(&self) -> Option<StateUse<'_>> {
        None
    }

    /// The tensor whose weight or state it changes. Its kernel does nothing if that one is skipped.
    fn stepped_tensor(&self) -> Option<usize> {
        self.state().map(|state| state.span.tensor)
    }

    /// The same on a narrower span. An item that uses state must provide this.
    fn narrow(&self, _span: Span) -> Self {
        self.clone()
    }
}

impl<T: Item> Operation for Vec<T> {
    const NAME: &'static str = T::KERNEL;

    fn layouts() -> Vec<StructLayout> {
        T::Arguments::layouts()
    }

    fn is_empty(&self) -> bool {
        Vec::is_empty(self)
    }

    fn accesses(&self, all: &mut Accesses) {
        self.iter().for_each(|item| item.accesses(all));
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let is_skipped = |tensor| host.options(tensor).is_skipped();
        let mut running = self.iter().filter(|item| !item.stepped_tensor().is_some_and(is_skipped));
        running.try_for_each(|item| item.run(host))
    }

    fn launch(&self, tables: &mut Tables, ops: Range<usize>) -> Option<Launch> {
        Some(launch_items(self, tables, ops, T::KERNEL, T::second_parameter))
    }

    fn state(&self) -> Vec<StateUse<'_>> {
        self.iter().filter_map(T::state).collect()
    }

    fn select(&self, parts: Vec<(usize, Span)>) -> Self {
        parts.into_iter().map(|(index, span)| self[index].narrow(span)).collect()
    }
}

/// Puts the items in the tables, and gives each a thread block for every [`BLOCK`] elements.
pub(super) fn launch_items<T: Item>(
    items: &[T],
    tables: &mut Tables,
    ops: Range<usize>,
    kernel: &'static str,
    second_parameter: impl Fn(&Addresses) -> Option<u64> + Send + Sync + 'static,
) -> Launch {
    let (mut blocks, mut arguments) = (0, Vec::new());
    for item in items {
        arguments.push(
            item.arguments(BlockRange { first_block: blocks as u32, count: item.len() as u32 }),
        );
        blocks += item.len().div_ceil(BLOCK);
    }
    let start = tables.add(&bytemuck::pod_collect_to_vec(&arguments)) as u64;
    let item_count = items.len() as u64;
    let parameters = Box::new(move |at: &Addresses| {
        let list = ItemList { bindings: at.bindings, items: at.tables + 8 * start, item_count };
        let second = second_parameter(at).map(|word| bytes_of(&word).to_vec());
        Ok([bytes_of(&list).to_vec()].into_iter().chain(second).collect())
    });
    Launch { variant: Variant::elementwise(kernel), blocks, parameters, ops }
}
