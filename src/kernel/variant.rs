//! Each kernel's source, and the definitions that make one variant of it.

use std::fmt;

use super::TileShape;
use crate::{DType, ProductKernel};

macro_rules! source {
    ($name:literal, $extension:literal) => {
        ($name, include_str!(concat!("../../cuda/", $name, $extension)))
    };
}

/// The name and text of every header.
pub(crate) const HEADERS: [(&str, &str); 5] = [
    source!("common.cuh", ""),
    source!("elementwise.cuh", ""),
    source!("hopper.cuh", ""),
    source!("product.cuh", ""),
    source!("tree_sum.cuh", ""),
];

/// Of every kernel and header.
#[cfg(feature = "cli")]
pub(crate) fn sources_digest() -> String {
    let sources = Variant::all(true).into_iter().map(Variant::source).chain(HEADERS);
    let texts: std::collections::BTreeMap<_, _> = sources.collect();
    crate::digest(&texts.values().map(|text| text.as_bytes()).collect::<Vec<_>>())[..12].into()
}

/// The kernels other than products. Each has one variant, which reads types from its bindings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Elementwise {
    Guard,
    Momentum,
    SumSquares,
    Norms,
    Normalise,
    Copy,
    Update,
    AdamW,
    QkClip,
    Reduce,
}

/// The products that an iteration needs, by how their operands lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    /// A·Bᵀ, symmetric: X·Xᵀ, and all products of symmetric matrices.
    Symmetric,
    /// Aᵀ·B, symmetric: Xᵀ·X of a tall matrix.
    SymmetricTall,
    /// A·B: a symmetric matrix times a wide one.
    Dense,
    /// A·Bᵀ: a tall matrix times a symmetric one.
    DenseTall,
}

impl Form {
    pub fn is_symmetric(self) -> bool {
        matches!(self, Self::Symmetric | Self::SymmetricTall)
    }

    /// For A and for B, whether K runs down the rows in memory instead of along them.
    pub fn transposed(self) -> [bool; 2] {
        [self == Self::SymmetricTall, matches!(self, Self::SymmetricTall | Self::Dense)]
    }
}

/// One compiled kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Variant {
    Elementwise(Elementwise),
    /// Without a tile shape, the simple kernel.
    Product {
        form: Form,
        operand: DType,
        tile: Option<TileShape>,
    },
}

impl Variant {
    /// Every variant that a GPU may be asked to run.
    #[cfg(any(test, feature = "cli"))]
    pub fn all(hopper: bool) -> Vec<Self> {
        use Elementwise::*;
        let elementwise =
            [Guard, Momentum, SumSquares, Norms, Normalise, Copy, Update, AdamW, QkClip, Reduce];
        let mut all = elementwise.map(Self::Elementwise).to_vec();
        let tiles = ProductKernel::ALL.iter().filter_map(|&kernel| TileShape::of(kernel));
        for tile in tiles.filter(|_| hopper).map(Some).chain([None]) {
            for form in [Form::Symmetric, Form::SymmetricTall, Form::Dense, Form::DenseTall] {
                all.extend([DType::F16, DType::Bf16].map(|operand| Self::Product {
                    form,
                    operand,
                    tile,
                }));
            }
        }
        all
    }

    /// The kernel's name, which is also its file's stem, and that file's text.
    pub fn source(self) -> (&'static str, &'static str) {
        match self {
            Self::Elementwise(Elementwise::Guard) => source!("guard", ".cu"),
            Self::Elementwise(Elementwise::Momentum) => source!("momentum", ".cu"),
            Self::Elementwise(Elementwise::SumSquares) => source!("sum_squares", ".cu"),
            Self::Elementwise(Elementwise::Norms) => source!("norms", ".cu"),
            Self::Elementwise(Elementwise::Normalise) => source!("normalise", ".cu"),
            Self::Elementwise(Elementwise::Copy) => source!("copy", ".cu"),
            Self::Elementwise(Elementwise::Update) => source!("update", ".cu"),
            Self::Elementwise(Elementwise::AdamW) => source!("adamw", ".cu"),
            Self::Elementwise(Elementwise::QkClip) => source!("qk_clip", ".cu"),
            Self::Elementwise(Elementwise::Reduce) => source!("reduce", ".cu"),
            Self::Product { tile: Some(_), .. } => source!("product", ".cu"),
            Self::Product { tile: None, .. } => source!("product_simple", ".cu"),
        }
    }

    /// The compiler's `-D` options.
    pub fn definitions(self) -> Vec<String> {
        let Self::Product { form, operand, tile } = self else { return Vec::new() };
        let [a, b] = form.transposed().map(usize::from);
        let mut numbers = vec![
            ("A_TRANSPOSED", a),
            ("B_TRANSPOSED", b),
            ("SYMMETRIC", form.is_symmetric().into()),
        ];
        if let Some(TileShape { consumers, pieces, stages, resident }) = tile {
            numbers.extend([
                ("CONSUMERS", consumers),
                ("MAX_PIECES", pieces),
                ("STAGES", stages),
                ("RESIDENT", resident),
            ]);
        }
        let numbers = numbers.iter().map(|(name, value)| format!("-D{name}={value}"));
        numbers.chain([format!("-DOPERAND={}", operand.name().to_uppercase())]).collect()
    }

    /// Dynamic shared memory.
    pub fn shared_bytes(self) -> usize {
        match self {
            Self::Product { tile: Some(tile), .. } => tile.shared_bytes(),
            _ => 0,
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.source().0)?;
        match self {
            Self::Elementwise(_) => Ok(()),
            Self::Product { form, operand, tile: None } => write!(f, " {form:?} {operand}"),
            Self::Product { form, operand, tile: Some(tile) } => {
                write!(f, " {tile} {form:?} {operand}")
            }
        }
    }
}
