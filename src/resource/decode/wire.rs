//! Protobuf decoding with bounded memory.
//!
//! A generated struct can be a thousand times the size of its encoding. So the long lists, chains
//! and routes, are decoded one element at a time, and the rest is measured before it is decoded.

use prost::Message;

use super::{Result, invalid};
use crate::limits::Budget;

/// Deeper than prost will decode.
const MAX_DEPTH: usize = 128;

// Protobuf's wire types, which are the low three bits of a field's key.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const START_GROUP: u64 = 3;
const END_GROUP: u64 = 4;
const FIXED_32: u64 = 5;

/// The encoded elements of a field that was set aside.
pub(super) struct Elements<'b> {
    next: &'b [u8],
    /// What follows `next`.
    rest: &'b [u8],
    tag: u64,
    count: usize,
}

impl Elements<'_> {
    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// A field that is not a list, if it is set. Protobuf merges its occurrences, each a whole
    /// message.
    pub(super) fn merged(self) -> Result<Option<Vec<u8>>> {
        let mut merged: Option<Vec<u8>> = None;
        for bytes in self {
            // Checked alone, or an occurrence that is cut short could be completed by the next.
            <()>::decode(bytes)?;
            merged.get_or_insert_default().extend(bytes);
        }
        Ok(merged)
    }

    pub(super) fn clear(&mut self) {
        self.count = 0;
    }
}

impl<'b> Iterator for Elements<'b> {
    type Item = &'b [u8];

    fn next(&mut self) -> Option<&'b [u8]> {
        self.count = self.count.checked_sub(1)?;
        let element = self.next;
        if self.count > 0 {
            self.next = loop {
                let field = next_field(&mut self.rest)?;
                if let Some(payload) = field.payload
                    && field.tag == self.tag
                {
                    break payload;
                }
            };
        }
        Some(element)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.count, Some(self.count))
    }
}

/// Decodes `bytes` into `message`, except for the fields numbered `tags`, which are set aside.
pub(super) fn merge_around<'b, const N: usize>(
    message: &mut impl Message,
    bytes: &'b [u8],
    tags: [u32; N],
    mut fields: Budget,
) -> Result<[Elements<'b>; N]> {
    // A field takes at least two bytes, so most messages are too short to need counting.
    let needs_counting = bytes.len() / 2 > fields.max();
    let mut merge = |run: &[u8], fields: &mut Budget| -> Result<()> {
        if needs_counting {
            count_fields(run, 0, fields)?;
        }
        if !run.is_empty() {
            message.merge(run)?;
        }
        Ok(())
    };
    let mut lists = tags.map(|tag| Elements {
        next: &[],
        rest: &[],
        tag: tag.into(),
        count: 0,
    });
    // `run` starts at the first field that has been neither merged nor set aside.
    let mut run = bytes;
    let mut rest = bytes;
    while N > 0 && !rest.is_empty() {
        let run_length = run.len() - rest.len();
        let Some(field) = next_field(&mut rest) else {
            return invalid("it is not valid protobuf");
        };
        let Some(element) = field.payload else {
            continue;
        };
        let Some(list) = lists.iter_mut().find(|list| list.tag == field.tag) else {
            continue;
        };
        merge(&run[..run_length], &mut fields)?;
        fields.spend(1)?;
        if list.is_empty() {
            list.next = element;
            list.rest = rest;
        }
        list.count += 1;
        run = rest;
    }
    merge(run, &mut fields)?;
    Ok(lists)
}

/// With no schema, anything that parses as a message is counted as one: an upper bound.
fn count_fields(mut bytes: &[u8], depth: usize, fields: &mut Budget) -> Result<()> {
    while let Some(field) = next_field(&mut bytes) {
        fields.spend(1)?;
        if let Some(payload) = field.payload
            && depth < MAX_DEPTH
        {
            count_fields(payload, depth + 1, fields)?;
        }
    }
    Ok(())
}

struct WireField<'a> {
    tag: u64,
    /// `None` unless the field is length-delimited.
    payload: Option<&'a [u8]>,
}

/// Takes one field off the front of `bytes`.
#[inline(always)]
fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<WireField<'a>> {
    let key = varint(bytes)?;
    let wire_type = key & 7;
    let length = match wire_type {
        VARINT => {
            varint(bytes)?;
            0
        }
        FIXED_64 => 8,
        LENGTH_DELIMITED => usize::try_from(varint(bytes)?).ok()?,
        // prost skips unknown groups, so counting must not stop at one.
        START_GROUP | END_GROUP => 0,
        FIXED_32 => 4,
        _ => return None,
    };
    let payload = bytes.split_off(..length)?;
    Some(WireField {
        tag: key >> 3,
        payload: (wire_type == LENGTH_DELIMITED).then_some(payload),
    })
}

#[inline(always)]
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    match bytes.first()? {
        ..0x80 => bytes.split_off_first().map(|&only| only.into()),
        _ => long_varint(bytes),
    }
}

fn long_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            // The tenth byte has room for one bit.
            return (shift < 63 || byte < 2).then_some(value);
        }
    }
    None
}
