//! The end-to-end tests, in one program so that it is quick to link and easy to carry to a GPU host.
//!
//! Tests that need something are ignored by default, and say what. Those with `cuda` in their path
//! need a GPU, and those with `reference_data` need the folder that `ORTHOSTEP_DATA` names.

#[macro_use]
mod support;

mod api;
mod checkpoint_command;
mod checkpoints;
mod clipping;
mod command;
mod digests;
mod distributed;
mod doctor;
mod dtensor;
mod fetching;
mod gather;
mod large;
mod memory;
mod mixes;
mod model_files;
mod offload;
mod one_rank;
mod outputs;
mod overlap;
mod own_model;
mod parsers;
mod phases;
mod processes;
mod products;
mod ranking;
mod reference_data;
mod refusals;
mod reports;
mod rerouting;
mod routing;
mod rules;
mod safety;
mod simulation;
mod splits;
mod sweep;
mod tensor_cores;
mod workbench;
