//! Public enums that users choose by name.

/// Defines an enum with strum's derives, and what the API has beyond them: `ALL`, `name`, and an
/// error that lists the choices. It is stored by its name.
macro_rules! named {
    ($(#[$meta:meta])* $option:literal, enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $text:literal,)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
        #[derive(strum::Display, strum::EnumString, strum::IntoStaticStr, strum::VariantArray)]
        #[strum(parse_err_ty = crate::Error, parse_err_fn = Self::unknown)]
        #[serde(into = "&str")]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_meta])* #[strum(serialize = $text)] $variant,)+
        }

        impl $name {
            /// Every choice.
            pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

            /// The name that users give.
            pub fn name(self) -> &'static str {
                self.into()
            }

            fn unknown(text: &str) -> crate::Error {
                let choices = [$($text),+].join(", ");
                crate::Error::option($option, format!("'{text}' is not one of {choices}"))
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(crate) use named;
