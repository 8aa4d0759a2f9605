//! Protobuf decoding with bounded memory.
//!
//! A generated struct can be a thousand times the size of its encoding. So the long lists, chains
//! and routes, are decoded one element at a time, and the rest is measured before it is decoded.

use prost::Message;

use super::{Result, invalid};
use crate::limits::Budget;

/// Deeper than prost will decode.
const MAX_DEPTH: usize = 128;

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

    /// A field that is not a list, if it is set. Protobuf merges its occurrences, each a whole message.
    pub(super) fn merged(self) -> Result<Option<Vec<u8>>> {
        let mut merged: Option<Vec<u8>> = None;
        for bytes in self {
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
            let mut fields = std::iter::from_fn(|| next_field(&mut self.rest));
            self.next = fields.find_map(|(tag, payload)| payload.filter(|_| tag == self.tag))?;
        }
        Some(element)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.count, Some(self.count))
    }
}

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
        Ok(if run.is_empty() {
            Ok(())
        } else {
            message.merge(run)
        }?)
    };
    let mut lists = tags.map(|tag| Elements {
        next: &[],
        rest: &[],
        tag: tag.into(),
        count: 0,
    });
    // `run` starts at the first field that has been neither merged nor set aside.
    let (mut run, mut rest) = (bytes, bytes);
    while N > 0 && !rest.is_empty() {
        let field = rest;
        let Some((tag, payload)) = next_field(&mut rest) else {
            return invalid("it is not valid protobuf");
        };
        if let Some((list, element)) = lists.iter_mut().find(|list| list.tag == tag).zip(payload) {
            merge(&run[..run.len() - field.len()], &mut fields)?;
            fields.spend(1)?;
            if list.is_empty() {
                (list.next, list.rest) = (element, rest);
            }
            list.count += 1;
            run = rest;
        }
    }
    merge(run, &mut fields)?;
    Ok(lists)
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
#[inline(always)]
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
