//! x
mod descriptors;
