package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"time"
)

const (
	// shortestWatch is the least that a watch is asked to last. Each lasts up to twice that.
	shortestWatch = 5 * time.Minute
	// anyVersion lets the API server answer from its cache, however old that is.
	anyVersion = "0"
)

// follow keeps the pods up to date until ctx ends.
func (n *Node) follow(ctx context.Context) {
	var (
		retry backoff
		err   error
	)
	version := anyVersion
	for listed := false; ; {
		if !listed {
			err = n.list(ctx, &version)
		}
		if err == nil {
			err = n.watch(ctx, &version, func() { retry = 0; n.report(&n.watchErr, nil) })
		}
		// After any failure the changes since the last version may be lost to us, so the pods are listed anew.
		listed = err == nil
		if refused(err, http.StatusGatewayTimeout) {
			version = anyVersion // the server has not come as far as ours, as after a restore from a backup
		}
		if !refused(err, http.StatusGone) {
			n.report(&n.watchErr, err)
		}
		if !retry.wait(ctx) {
			return
		}
	}
}

func (n *Node) report(field *error, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	*field = err
}

func (n *Node) getPods(ctx context.Context, version string, query url.Values) (io.ReadCloser, error) {
	query.Set("fieldSelector", "spec.nodeName="+n.settings.Name)
	query.Set("resourceVersion", version)
	return n.client.send(ctx, http.MethodGet, "/api/v1/pods", query, nil)
}

// list replaces the pods with a whole list that is no older than version, or changes nothing.
func (n *Node) list(ctx context.Context, version *string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	body, err := n.getPods(ctx, *version, url.Values{"resourceVersionMatch": {"NotOlderThan"}})
	if err != nil {
		return err
	}
	defer body.Close()
	pods := map[string]*pod{}
	listed, err := readList(body, func(o *object) {
		if p := newPod(o, n.settings.CgroupRoot); p != nil {
			pods[p.UID] = p
		}
	})
	if err != nil {
		return fmt.Errorf("read the list: %w", err)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for uid, p := range pods {
		p.succeed(n.pods[uid])
	}
	n.pods, *version = pods, listed
	return nil
}

// readList decodes one pod at a time, since a node's together are megabytes of text.
func readList(body io.Reader, each func(*object)) (version string, _ error) {
	var metadata struct{ ResourceVersion string }
	text := json.NewDecoder(body)
	err := readBracketed(text, func() error {
		switch key, err := text.Token(); {
		case err != nil:
			return err
		case key == "metadata":
			return text.Decode(&metadata)
		case key != "items":
			return text.Decode(new(json.RawMessage))
		}
		return readBracketed(text, func() error {
			var o object
			err := text.Decode(&o)
			each(&o)
			return err
		})
	})
	if err == nil && metadata.ResourceVersion == "" {
		err = errors.New("it is not a list of pods")
	}
	return metadata.ResourceVersion, err
}

// readBracketed calls read for each member of the object or array that comes next. A null has none.
func readBracketed(text *json.Decoder, read func() error) error {
	opening, err := text.Token()
	if opening == nil {
		return err
	}
	for text.More() {
		if err := read(); err != nil {
			return err
		}
	}
	_, err = text.Token()
	return err
}

// watch applies the changes since version, which it advances, until the server ends the watch.
func (n *Node) watch(ctx context.Context, version *string, opened func()) error {
	length := shortestWatch + rand.N(shortestWatch)
	ctx, cancel := context.WithTimeout(ctx, length+patience)
	defer cancel()
	body, err := n.getPods(ctx, *version, url.Values{
		"watch": {"true"}, "allowWatchBookmarks": {"true"}, "timeoutSeconds": {fmt.Sprint(int(length.Seconds()))},
	})
	if err != nil {
		return err
	}
	defer body.Close()
	opened()
	for changes := json.NewDecoder(body); ; {
		var change struct {
			Type   string
			Object json.RawMessage
		}
		switch err := changes.Decode(&change); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case change.Type == "ERROR":
			failure := new(refusal)
			return errors.Join(failure, json.Unmarshal(change.Object, failure))
		}
		var o object
		if err := json.Unmarshal(change.Object, &o); err != nil {
			return err
		}
		*version = o.Metadata.ResourceVersion
		n.update(&o, change.Type == "DELETED")
	}
}

// update takes in one change. A bookmark is a pod with nothing but a version, and so changes nothing.
func (n *Node) update(o *object, deleted bool) {
	p := newPod(o, n.settings.CgroupRoot)
	n.mu.Lock()
	defer n.mu.Unlock()
	if deleted || p == nil {
		delete(n.pods, o.Metadata.UID)
		return
	}
	p.succeed(n.pods[p.UID])
	n.pods[p.UID] = p
}
