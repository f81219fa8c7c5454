//! What is known of a tensor besides its name, and why it takes its route.

/// What a framework knows of a tensor from the module that owns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A linear layer's weight, as (outputs, inputs).
    Linear,
    /// The same, in the model's last layer, which may be an output head.
    LastLinear,
    /// The same, in a layer that is known to feed another, and so is no output head.
    InnerLinear,
    /// The same, in a layer whose shape suggests an output head.
    LikelyHead,
    /// A linear layer's weight, as (inputs, outputs).
    TransposedLinear,
    /// A convolution's filters, which mix channels.
    Convolution,
    /// Filters that each see one channel.
    Depthwise,
    /// An embedding table or an output head.
    Embedding,
    /// A normalisation's gains or biases.
    Norm,
    /// A stack of experts, each as (outputs, inputs).
    Stack,
    /// A stack of experts, each as (inputs, outputs).
    TransposedStack,
    /// Experts of this many rows each, one below another in two axes.
    Blocks(usize),
    /// A parameter of none of these modules.
    Bare,
    /// A linear layer's weight that has an output head's shape, but may feed a layer beside it.
    LikelyInner,
}

macro_rules! reasons {
    ($($variant:ident = $text:literal,)*) => {
        /// Why a tensor takes its route.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = concat!("Shown as \"", $text, "\".")] $variant,)*
        }

        impl Reason {
            /// The reason in words, for people to read.
            pub fn text(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}

reasons! {
    Override = "override",
    Vector = "vector or scalar",
    Elementwise = "gains or biases",
    ExpertBiases = "stack of expert biases",
    Embedding = "embedding or output head",
    Depthwise = "depthwise filter",
    Linear = "linear layer",
    TwoAxes = "two axes",
    Convolution = "convolution",
    Experts = "stack of experts",
    LikelyEmbedding = "looks like an embedding or output head",
    LikelyMask = "looks like a mask, not a parameter",
    LikelyDepthwise = "looks like a depthwise filter",
    LikelyHidden = "last layer, taken for a hidden one",
    LikelyMatrix = "looks like one matrix",
    LikelyStack = "looks like a stack of matrices",
    LikelyInner = "shaped like an output head, taken for a hidden layer",
}

impl Reason {
    /// Whether only a hint in the name or the shape decided, so that a user should check the route.
    pub fn is_guess(self) -> bool {
        use Reason::*;
        matches!(self, LikelyEmbedding | LikelyMask | LikelyDepthwise)
            || matches!(self, LikelyHidden | LikelyMatrix | LikelyStack | LikelyInner)
    }
}
