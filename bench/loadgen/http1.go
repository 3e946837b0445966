package loadgen

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
)

func openHTTP(conn net.Conn, t *Target) (session, error) {
	request := fmt.Sprintf("GET %s HTTP/1.1\r\nHost: %s\r\nAccept-Encoding: gzip\r\n\r\n", t.url.RequestURI(), t.url.Host)
	return newOrdered(conn, request, skipHTTPReply), nil
}

// skipHTTPReply does not use net/http, whose copies and allocations would show in every latency.
func skipHTTPReply(r *bufio.Reader) error {
	line, err := r.ReadSlice('\n')
	if err != nil {
		return err
	}
	version, rest, _ := bytes.Cut(line, []byte(" "))
	status, _ := strconv.Atoi(string(rest[:min(len(rest), 3)]))
	if !bytes.HasPrefix(version, []byte("HTTP/1.")) || status < http.StatusContinue || status >= http.StatusBadRequest {
		return refusal(line)
	}
	body := framing{size: -1, last: string(version) == "HTTP/1.0"}
	switch err = body.read(r); {
	case err != nil, status == http.StatusNoContent, status == http.StatusNotModified:
	case status < http.StatusOK:
		return skipHTTPReply(r)
	case body.chunked:
		err = skipChunks(r)
	case body.size >= 0:
		_, err = r.Discard(body.size)
	default:
		_, err = io.Copy(io.Discard, r)
		body.last = true
	}
	if err == nil && body.last {
		return errLastReply
	}
	return err
}

// framing is what a reply's headers say of where it ends.
type framing struct {
	size          int
	chunked, last bool
}

func (f *framing) read(r *bufio.Reader) error {
	is := func(text []byte, want string) bool { return bytes.EqualFold(text, []byte(want)) }
	for {
		line, err := r.ReadSlice('\n')
		name, value, isHeader := bytes.Cut(line, []byte(":"))
		if err != nil || !isHeader {
			return err
		}
		switch value = bytes.TrimSpace(value); {
		case is(name, "Content-Length"):
			if f.size, err = strconv.Atoi(string(value)); err != nil {
				return refusal(line)
			}
		case is(name, "Transfer-Encoding"):
			f.chunked = true
		case is(name, "Connection"):
			f.last = is(value, "close")
		}
	}
}

func skipChunks(r *bufio.Reader) error {
	for {
		line, err := r.ReadSlice('\n')
		if err != nil {
			return err
		}
		digits, _, _ := bytes.Cut(bytes.TrimSpace(line), []byte(";"))
		size, err := strconv.ParseUint(string(digits), 16, 31)
		if err != nil {
			return refusal(line)
		}
		if size == 0 {
			return new(framing).read(r) // trailers
		}
		if _, err := r.Discard(int(size) + len("\r\n")); err != nil {
			return err
		}
	}
}
