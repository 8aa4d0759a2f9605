//! Protobuf decoding with bounded memory.
//!
//! A generated struct can be a thousand times the size of its encoding. So the long lists, chains
//! and routes, are decoded one element at a time, and the rest is measured before it is decoded.

use prost::Message;

use super::{Result, invalid};
use crate::limits::Budget;

/// Deeper than prost will decode.
const MAX_DEPTH: usize = 128;

pub(super) fn merge<T: Message>(message: &mut T, bytes: &[u8], fields: &mut Budget) -> Result<()> {
    // A field takes at least two bytes, so most messages are too short to need counting.
    if bytes.len() / 2 > fields.max() {
        count_fields(bytes, 0, fields)?;
    }
    Ok(message.merge(bytes)?)
}

pub(super) fn decode_around<T: Message + Default>(
    bytes: &[u8],
    tag: u32,
    mut fields: Budget,
) -> Result<(T, Vec<&[u8]>)> {
    let (mut others, mut elements) = (Vec::new(), Vec::new());
    let mut rest = bytes;
    while !rest.is_empty() {
        let start = rest;
        match next_field(&mut rest) {
            Some((found, Some(element))) if found == u64::from(tag) => {
                fields.spend(1)?;
                elements.push(element);
            }
            Some(_) => others.extend(&start[..start.len() - rest.len()]),
            None => return invalid("it is not valid protobuf"),
        }
    }
    let mut message = T::default();
    merge(&mut message, &others, &mut fields)?;
    Ok((message, elements))
}

pub(super) fn has_field(mut bytes: &[u8], tag: u32) -> bool {
    std::iter::from_fn(|| next_field(&mut bytes)).any(|(found, _)| found == u64::from(tag))
}

/// With no schema, anything that parses as a message is counted as one: an upper bound.
fn count_fields(mut bytes: &[u8], depth: usize, fields: &mut Budget) -> Result<()> {
    while let Some((_, payload)) = next_field(&mut bytes) {
        fields.spend(1)?;
        if let Some(payload) = payload.filter(|_| depth < MAX_DEPTH) {
            count_fields(payload, depth + 1, fields)?;
        }
    }
    Ok(())
}

/// Takes one field: its number, and its payload if it is length-delimited.
fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<(u64, Option<&'a [u8]>)> {
    let key = varint(bytes)?;
    let length = match key & 7 {
        0 => varint(bytes).map(|_| 0)?,
        1 => 8,
        2 => usize::try_from(varint(bytes)?).ok()?,
        // prost skips unknown groups, so counting must not stop at one.
        3 | 4 => 0,
        5 => 4,
        _ => return None,
    };
    let payload = bytes.split_off(..length)?;
    Some((key >> 3, (key & 7 == 2).then_some(payload)))
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
