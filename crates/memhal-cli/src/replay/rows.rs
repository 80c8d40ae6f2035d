//! The lines of a log, and the cells of each.
//!
//! A row is always one line, so that a stray quote affects no later row and an error can name its line.

use std::io::{self, BufReader, Bytes, Cursor, Read, SeekFrom};

use anyhow::{Result, ensure};
use csv::{Position, Reader, ReaderBuilder, StringRecord};
use encoding_rs_io::DecodeReaderBytes;

/// A longer line is no row of a log, and is cut so that it cannot fill the memory.
const LONGEST_LINE: usize = 1 << 16;

/// Reads lines that end in LF, CRLF or CR.
pub(super) struct Lines {
    text: Bytes<BufReader<Box<dyn Read>>>,
    follows_return: bool,
    /// The number of the latest line.
    pub(super) number: u64,
}

impl Lines {
    pub(super) fn new(input: impl Read + 'static) -> Self {
        let text: Box<dyn Read> = Box::new(DecodeReaderBytes::new(input));
        Self { text: BufReader::new(text).bytes(), follows_return: false, number: 0 }
    }

    /// The next line, without its ending and without NULs, which no cell has a use for.
    pub(super) fn read(&mut self) -> io::Result<Option<String>> {
        let mut line = Vec::new();
        self.number += 1;
        for byte in self.text.by_ref().filter(|byte| !matches!(byte, Ok(0))) {
            let byte = byte?;
            match (byte, std::mem::replace(&mut self.follows_return, byte == b'\r')) {
                (b'\n', true) => {}
                (b'\n' | b'\r', _) => return Ok(Some(String::from_utf8_lossy(&line).into())),
                _ if line.len() < LONGEST_LINE => line.push(byte),
                _ => {}
            }
        }
        Ok((!line.is_empty()).then(|| String::from_utf8_lossy(&line).into()))
    }
}

/// Cuts lines into cells. It keeps one reader, since building one costs more than a row does.
pub(super) struct Splitter(Reader<Cursor<String>>);

impl Splitter {
    pub(super) fn new(delimiter: u8) -> Self {
        let mut builder = ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true);
        Self(builder.from_reader(Cursor::default()))
    }

    /// The cells of `line`, trimmed, and without the empty ones at its end.
    pub(super) fn split(&mut self, line: &str) -> Result<Vec<String>> {
        ensure!(line.len() < LONGEST_LINE, "it is too long for a row");
        // A no-break space in a code page is not UTF-8.
        *self.0.get_mut().get_mut() = line.replace(char::REPLACEMENT_CHARACTER, " ") + "\n";
        self.0.seek_raw(SeekFrom::Start(0), Position::new())?;
        let mut record = StringRecord::new();
        self.0.read_record(&mut record)?;
        ensure!(!record.as_slice().ends_with('\n'), "a quote is left open");
        let is_padding = |c: char| c.is_whitespace() || "\"'=\u{feff}\u{1a}".contains(c);
        let mut cells: Vec<String> =
            record.iter().map(|it| it.trim_matches(is_padding).into()).collect();
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        Ok(cells)
    }
}
