//! One type for all operations.

use super::*;

/// Defines [`Work`], whose methods are those of [`Operation`].
macro_rules! operations {
    ($($variant:ident($type:ty),)+) => {
        #[derive(Clone, Debug)]
        pub(crate) enum Work {
            $($variant($type),)+
        }

        impl Work {
            pub fn name(&self) -> &'static str {
                match self { $(Self::$variant(_) => <$type>::NAME,)+ }
            }

            pub fn is_empty(&self) -> bool {
                match self { $(Self::$variant(op) => op.is_empty(),)+ }
            }

            pub fn accesses(&self) -> Vec<Access> {
                let mut all = Accesses::default();
                match self { $(Self::$variant(op) => op.accesses(&mut all),)+ }
                all.0
            }

            pub fn run(&self, host: &dyn Host) -> Result<()> {
                match self { $(Self::$variant(op) => op.run(host),)+ }
            }

            pub fn launch(&self, tables: &mut Tables, ops: Range<usize>) -> Option<Launch> {
                match self { $(Self::$variant(op) => op.launch(tables, ops),)+ }
            }

            pub fn state(&self) -> Vec<StateUse<'_>> {
                match self { $(Self::$variant(op) => op.state(),)+ }
            }

            pub fn select(&self, parts: Vec<(usize, Span)>) -> Self {
                match self { $(Self::$variant(op) => Self::$variant(op.select(parts)),)+ }
            }
        }

        /// Every kernel but the products, each with the structs that it is passed.
        pub(crate) fn kernels() -> Vec<(Variant, Vec<StructLayout>)> {
            let mut all = vec![$((Variant::elementwise(<$type>::NAME), <$type>::layouts())),+];
            all.retain(|(_, layouts)| !layouts.is_empty());
            let decision = [Decision::layouts(), Ballot::layouts(), Status::layouts()].concat();
            let decision = [decision, TensorRates::layouts(), ClipRule::layouts()].concat();
            let others = [(BALLOT, decision.clone()), (VERDICT, decision), (UPLOAD, Upload::layouts())];
            all.extend(others.map(|(name, layouts)| (Variant::elementwise(name), layouts)));
            all
        }
    };
}

operations! {
    Guard(Vec<Guard>),
    GradNorm(Vec<GradNorm>),
    Momentum(Vec<Momentum>),
    SumSquares(Vec<SumSquares>),
    Norms(Norms),
    Normalise(Normalise),
    Product(Box<Product>),
    Function(FunctionCall),
    Copy(Vec<Move>),
    Transpose(Vec<Transpose>),
    LineSums(Vec<LineSums>),
    NorMuon(Vec<NorMuon>),
    ScaleLines(Vec<ScaleLines>),
    Hyperball(Vec<Hyperball>),
    Update(Vec<Update>),
    HyperballUpdate(Vec<HyperballUpdate>),
    AdamW(Vec<AdamWStep>),
    QkClip(Vec<ClipRows>),
    Masters(Vec<FollowWeights>),
    Reduce(Vec<Reduce>),
    Exchange(Messages),
    Fetch(Fetch),
    WriteBack(WriteBack),
    Prefetch(Prefetch),
    Evict(Evict),
}

/// Of the structs that kernels reach through their bindings, or share.
pub(crate) fn shared_layouts() -> Vec<StructLayout> {
    let bindings = [ItemList::layouts(), View::layouts(), Strides::layouts()];
    let scalars = [StepScalars::layouts(), MomentumScalars::layouts(), AdamWScalars::layouts()];
    [bindings.concat(), scalars.concat(), StepOptions::layouts(), ProductArguments::layouts()]
        .concat()
}
