//! Set `ORTHOSTEP_GALLERY` to a folder, and run the ignored test, to look at the pictures.

mod comparing;
mod content;
mod fit;
mod made_up;
mod output;
mod reading;
mod scales;
mod support;
mod winners;
